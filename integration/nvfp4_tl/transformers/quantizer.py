"""The hooks that `from_pretrained` and `save_pretrained` call."""

import re
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.config import CheckpointConfig
from nvfp4_tl.transformers.contents import OPTIONAL_SCALES, SINGLE_EXPERT, Contents
from nvfp4_tl.transformers.experts import LoadingExperts
from nvfp4_tl.transformers.layers import Loading


class NVFP4Config(QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, checked."""

    def __init__(self, **config: Any) -> None:
        self.__dict__.update(CheckpointConfig.from_json(config).to_json())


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
        self._contents = contents = Contents(model, checkpoint_files)
        unused = {re.escape(f".{kind}") + "$" for kind in OPTIONAL_SCALES}
        fused: dict[str, str] = {}
        for mixture, leaves in contents.mixtures().items():
            if name := contents.fused_name(mixture):
                experts = LoadingExperts(mixture, leaves, model.get_submodule(name))
                contents.check(mixture, experts.expected)
                model.set_submodule(name, experts)
                fused[mixture] = name
                unused |= {re.escape(f"{spelling}.") for spelling in (mixture, name)}

        def module_name(layer: str) -> str | None:
            match = SINGLE_EXPERT.fullmatch(layer)
            if match and match["mixture"] in fused:
                return fused[match["mixture"]] + layer.removeprefix(match["mixture"])
            return contents.module_name(layer)

        within_experts = tuple(f"{mixture}." for mixture in fused)
        for layer in contents.quantized_layers():
            if not layer.startswith(within_experts) and (name := module_name(layer)):
                loading = Loading(layer, model.get_submodule(name))
                contents.check(layer, loading.state_dict())
                model.set_submodule(name, loading)
        self._optional_scales: dict[str, Tensor] = {}
        for tensor, scale in contents.optional_scales.items():
            layer, _dot, kind = tensor.rpartition(".")
            if name := module_name(layer):
                self._optional_scales[f"{name}.{kind}"] = scale
        model._keys_to_ignore_on_load_unexpected = unused.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **_: Any
    ) -> PreTrainedModel:
        activations = getattr(self.quantization_config, "activations", "auto")
        names = [n for n, m in model.named_modules() if isinstance(m, Loading | LoadingExperts)]
        for name in names:  # by name, so that each layer's stored tensors are freed in turn
            loading = model.get_submodule(name)
            if isinstance(loading, LoadingExperts):
                model.set_submodule(name, loading.finish(self._contents, activations))
            else:
                model.set_submodule(name, loading.finish(activations))
        del self._contents
        return model

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """With the scales that only vLLM uses, so that saving loses nothing."""
        return model.state_dict() | self._optional_scales, {}
