"""The hooks that `from_pretrained` and `save_pretrained` call."""

import logging
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint import base
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.formats import describe
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.policy import by_reason, ignore_list
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.messages import listed
from nvfp4_linear.model.pretrained import keep_expert_names
from nvfp4_linear.precision import settle
from nvfp4_tl.completeness import account_for
from nvfp4_tl.transformers.contents import Contents
from nvfp4_tl.transformers.experts import LoadingExperts, renumbered
from nvfp4_tl.transformers.layers import Loading
from nvfp4_tl.transformers.widening import RESHAPED, Dequantizing, hold_codes, needs_floats, untie

logger = logging.getLogger("nvfp4_linear")


class NVFP4Config(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, checked."""

    def __init__(self, **config: Any) -> None:
        describe(config)
        self.__dict__.update(config)


class NVFP4Quantizer(HfQuantizer):
    """Swaps layers while the model is on the meta device, so its 16-bit form never exists."""

    requires_calibration = True  # which is how transformers says "only if already quantized"
    is_trainable = True  # through adapters
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: object = None, **_: Any) -> None:
        """Called again once "auto" has become a map."""
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise NVFP4Error(
                "device_map offloads part of the model, and quantized layers cannot be offloaded. "
                "Put all of it on GPUs, or all of it on the CPU."
            )

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if not checkpoint_files or not all(
            str(f).endswith(".safetensors") for f in checkpoint_files
        ):
            raise NVFP4Error(
                "An nvfp4_tl checkpoint loads only from its safetensors files. Give its folder or "
                "its hub name, and no state_dict."
            )
        description = describe(self.quantization_config.to_dict())
        self.contents = contents = Contents(model, description, checkpoint_files)
        index = contents.index
        is_whole_model = type(model).__name__ in (model.config.architectures or ())
        account = account_for(index, contents.mapping) if is_whole_model else None

        unused = {re.escape(f".{name.rpartition('.')[2]}") + "$" for name in _optional(index)}
        self._fused = fused = self._hold_experts(model)
        unused |= {re.escape(f"{name}.") for name in (*fused, *fused.values(), *self._dealt)}

        def module_name(layer: str) -> str | None:
            if (expert := expert_of(layer)) and expert.mixture in fused:
                return fused[expert.mixture] + layer.removeprefix(expert.mixture)
            return contents.module_name(layer)

        within_experts = tuple(f"{mixture}." for mixture in fused)
        self._widened: dict[str, str] = {}  # the layers that become floats, by module name
        self._tables: dict[str, Spec] = {}  # what those in NVFP4 become
        reasons = dict.fromkeys(contents.reshaped, RESHAPED)
        for layer, stored in index.layers.items():
            if layer.startswith(within_experts) or not (name := module_name(layer)):
                continue
            module = model.get_submodule(name)
            if stored.scheme.storage == Storage.FP8:
                self._widened[name] = layer
            elif (reason := needs_floats(model, name)) or isinstance(module, nn.Embedding):
                self._widened[name], self._tables[name] = layer, hold_codes(layer, module, contents)
                reasons |= {layer: reason} if reason else {}
            else:
                model.set_submodule(name, Loading(layer, module, contents))
        if account:
            account.check()
        for reason, layers in by_reason(reasons).items():
            logger.warning("nvfp4_tl holds %s as floats: %s", listed(layers), reason)
        for layer in (*self._widened.values(), *contents.reshaped):
            scales = filter(None, index.layers[layer].parts[1:3])
            unused |= {re.escape(scale.removeprefix(layer)) + "$" for scale in scales}
        self._optional_scales: dict[str, Tensor] = {}
        with contents.reading() as read:
            for tensor in _optional(index):
                layer, _dot, kind = tensor.rpartition(".")
                if layer not in reasons:
                    name = module_name(layer) or layer
                    self._optional_scales[f"{name}.{kind}"] = read(tensor).clone()
        model._keys_to_ignore_on_load_unexpected = unused.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )

    def _hold_experts(self, model: PreTrainedModel) -> dict[str, str]:
        """Put stand-ins where the model stacks experts. Gives its name for each such mixture."""
        contents, fused = self.contents, {}
        self._twins: dict[str, str] = {}  # from a module that is tied to experts, to those
        self._dealt: dict[str, tuple[str, int]] = {}  # each share's mixture, and its first number
        for mixture, leaves in contents.mixtures().items():
            holders = contents.holders(mixture)
            for name, share in holders.items():
                held = LoadingExperts(mixture, share, leaves, model.get_submodule(name), contents)
                self._twins |= dict.fromkeys(twins := untie(model, name), name)
                for each in name, *twins:
                    model.set_submodule(each, held)
                fused[mixture] = name if len(holders) == 1 else contents.mapping.renamed(mixture)
                if len(holders) > 1:
                    self._dealt[name] = fused[mixture], share.start
        return fused

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        if not self.contents.reshaped:
            return conversions
        return [Dequantizing.of(c) if isinstance(c, WeightConverter) else c for c in conversions]

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **_: Any
    ) -> PreTrainedModel:
        index, given = self.contents.index, getattr(self.quantization_config, "activations", None)
        activations = settle(given, index.activations)
        names = [n for n, m in model.named_modules() if isinstance(m, Loading | LoadingExperts)]
        for name in names:  # by name, so that each layer's stored tensors are freed in turn
            name = self._twins.get(name, name)
            loading = model.get_submodule(name)
            if isinstance(loading, LoadingExperts):
                model.set_submodule(name, loading.finish(self.contents, activations))
            else:
                model.set_submodule(name, loading.finish(activations))
        for twin, name in self._twins.items():
            model.set_submodule(twin, model.get_submodule(name))
        with self.contents.reading() as read, torch.no_grad():
            for name, layer in self._widened.items():
                weight = model.get_parameter(f"{name}.weight")  # a head may be tied to it
                if table := self._tables.get(name):
                    weight.data = weight.new_empty(table.shape, dtype=table.dtype)
                for rows, values in index.layers[layer].slices(read):
                    weight[rows] = values[:, : weight.shape[1]]
        keep_expert_names(model, {own: mixture for mixture, own in self._fused.items()})
        model.config.quantization_config = NVFP4Config(**_as_saved(index))
        del self.contents
        return model

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """With the scales that only vLLM uses, so that saving loses nothing."""
        twins = tuple(f"{twin}." for twin in self._twins)
        state = {key: x for key, x in model.state_dict().items() if not key.startswith(twins)}
        for name, place in self._dealt.items():
            for key in model.get_submodule(name).state_dict():
                state[renumbered(key, *place)] = state.pop(f"{name}.{key}")
        return state | self._optional_scales, {}


def _as_saved(index: Index) -> dict[str, Any]:
    """The config of what `state_dict` gives: our own format, with every row padded."""
    layers = {n: x for n, x in index.layers.items() if x.scheme.storage == Storage.NVFP4}
    contents = base.Contents(
        schemes={name: layer.scheme for name, layer in layers.items()},
        in_features={name: layer.shape[1] for name, layer in layers.items()},
        ignore=ignore_list(
            {name: role for name, role in index.roles.items() if name not in layers}
        ),
        has_kv_scales=index.description.kv_cache == "FP8",
        activations=index.activations,
    )
    config = Native.quantization_config(contents)
    return (
        config | index.description.config.to_json()
        if isinstance(index.description, Native)
        else config
    )


def _optional(index: Index) -> list[str]:
    """The scales that no layer of a transformers model holds."""
    input_scales = filter(None, (layer.parts.input_scale for layer in index.layers.values()))
    return [*input_scales, *index.attention_scales.values(), *index.unused]
