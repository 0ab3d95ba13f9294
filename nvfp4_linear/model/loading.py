"""load: fill any module, even one on the meta device, from a folder in the stored format."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Any, cast

import torch
from torch import Tensor, nn

from nvfp4_linear import floats
from nvfp4_linear.backends import check_settings
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.names import attention_scale_names
from nvfp4_linear.checkpoint.strays import OLD_BUFFERS
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import padded_columns
from nvfp4_linear.layer import QuantizedLayer
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.messages import listed
from nvfp4_linear.model import pretrained
from nvfp4_linear.model.folder import read_folder
from nvfp4_linear.model.fused_experts import FusedExperts
from nvfp4_linear.model.quantizing import Model, logger
from nvfp4_linear.model.saving import ACTIVATIONS, EXTRA_STATE, TIED, unlisted_tensors
from nvfp4_linear.model.structure import (
    names_of_modules,
    other_holders,
    swap,
    unregistered,
    unwrapped,
)
from nvfp4_linear.model.weight_reads import takes_weight_type
from nvfp4_linear.precision import settle
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight, describe, row_spans

_SAME_MODEL = "Build the model as it was before it was quantized and saved."
_SCALE = re.compile(r"\.(weight|input)_scale(_2)?$")
_CHUNK_WEIGHTS = 1 << 20  # in float32 at a time
_ANY_EXPERT = "0.layer.weight"  # stands for the tensors of fused experts where names are changed


def load(
    model: Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    backend: str = "auto",
    activations: str | None = None,
) -> Model:
    """Load the folder `path` into `model`, in place, and return it.

    The layers that the folder holds in NVFP4 are swapped, so `model` may be on the meta device, and
    its float weights then never exist. All goes to `device`; by default a tensor stays where it is,
    and one on the meta device goes to the CPU. `activations` overrules the saved setting.
    """
    check_settings(backend, activations or "auto")
    holders = other_holders(model)  # while the wrappers are in place
    with unwrapped(model) as root:
        _fill(root, _Loader(root, Path(path), device, holders), backend, activations)
        if device is not None:
            root.to(device)
        pretrained.declare_quantized(root)
    return model


def _fill(root: nn.Module, loader: "_Loader", backend: str, activations: str | None) -> None:
    modules = names_of_modules(root)
    layers: dict[nn.Module, nn.Module] = {}  # held aside, so that a refusal changes nothing
    for module, names in modules.items():
        setting = settle(activations, loader.activations(names[0]))
        layer = loader.quantized(module, names, {"backend": backend, "activations": setting})
        if layer is not None:
            layers[module] = layer
    state, unlisted = loader.rest({m: modules[m] for m in layers}), loader.unlisted()
    if loader.widened:
        logger.warning("load holds %s as floats, as the model needs", listed(loader.widened))

    try:
        root.load_state_dict(state, strict=False, assign=loader.assigns)
    except RuntimeError as error:  # from a layer that was quantized already
        raise NVFP4Error(str(error)) from None
    for module, name, tensor in unlisted:
        if (own := getattr(module, name)).is_meta or not own.equal(tensor):  # it may be a view
            setattr(module, name, tensor)
    for module, names in modules.items():
        if module in layers:
            swap(root, names, layers[module])
        elif isinstance(module, QuantizedLayer):
            saved = loader.activations(names[0])
            module.activations = settle(activations, saved or module.activations)


class _Loader:
    """Reads and checks. It changes nothing in the model."""

    def __init__(
        self,
        model: nn.Module,
        folder: Path,
        device: torch.device | str | None,
        holders: Mapping[nn.Module, str],
    ) -> None:
        self._model, self._folder, self._device, self._holders = model, folder, device, holders
        self._config, self._tensors, self._unlisted = read_folder(folder)
        self._remedy = _SAME_MODEL + " Or use from_pretrained." * pretrained.is_pretrained(model)
        self.widened: list[str] = []
        self._unread = set(self._tensors.specs)
        self._tied = self._note(TIED) or getattr(model, "all_tied_weights_keys", {})
        self._activations = self._note(ACTIVATIONS)
        self._expected = model.state_dict(keep_vars=True)
        self._uses = Counter(map(id, self._expected.values()))
        self.assigns = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        stacks = [name for name in self._expected if name.endswith(".down_proj")]
        probes = [name.removesuffix("down_proj") + _ANY_EXPERT for name in stacks]
        self._renamed = pretrained.stored_names(model, [*self._expected, *probes])
        base = f"{getattr(model, 'base_model_prefix', '')}."
        if not any(name.startswith(base) for name in self._unread):  # as in GPT-2's files
            self._renamed = {key: name.removeprefix(base) for key, name in self._renamed.items()}
        for stack, probe in zip(stacks, probes, strict=True):  # Step's has a rule only for stacks
            mixture, is_renamed, _ = self._renamed.get(stack, "").partition(".down_proj.weight")
            if is_renamed and f"{mixture}.experts.0.down_proj.weight" in self._tensors.specs:
                self._renamed[probe] = f"{mixture}.experts.{_ANY_EXPERT}"

    def activations(self, layer: str) -> str | None:
        return self._activations.get(layer) or self._config.setting

    def quantized(
        self, module: Any, names: list[str], settings: Mapping[str, str]
    ) -> nn.Module | None:
        """A new layer, if the folder has this float module quantized under any of its names."""
        if isinstance(module, QuantizedLayer):
            return None
        if (is_table := isinstance(module, nn.Embedding)) or floats.is_linear(module):
            starts = self._find(names, "weight", STORED_NAMES[1:])
        elif "down_proj" in module._parameters:
            signs = [f"0.{down}.{x}" for down in ("down_proj", "w2") for x in STORED_NAMES[1:]]
            starts = self._find(names, _ANY_EXPERT, signs)
        else:
            return None
        if not starts:
            return None
        if names == [""]:
            raise NVFP4Error("A lone layer cannot be swapped in place; load into an NVFP4Linear.")
        if module in self._holders:
            raise _cannot_swap(starts[0], f"{self._holders[module]} holds it too")
        for copy in starts[1:]:  # of a layer that the model holds under several names
            for name in [name for name in self._unread if name.startswith(copy)]:
                self._check_alike(name, starts[0] + name.removeprefix(copy))
        if is_table or (isinstance(module, nn.Linear) and self._needs_floats(module, names)):
            self._tensors.put(f"{starts[0]}weight", self._floats(f"{starts[0]}weight"))
            return None
        read = self._linear if floats.is_linear(module) else self._experts
        return read(module, starts[0], settings)

    def rest(self, swapped: Mapping[nn.Module, list[str]]) -> dict[str, Any]:
        """The model's state, less what the layers that take the place of `swapped` hold."""
        replaced = {
            f"{name}.{leaf}"
            for module, names in swapped.items()
            for name in names
            for leaf in (["weight"] if floats.is_linear(module) else module.state_dict())
        }
        expected = {key: own for key, own in self._expected.items() if key not in replaced}
        state = {key: x for key, x in self._note(EXTRA_STATE).items() if key in expected}
        expected = {key: own for key, own in expected.items() if key not in state}
        if absent := {key for key in expected if not self._stored(key)}:
            parts = [name for name in self._unread if not _SCALE.search(name)]
            for key, made in pretrained.converted(self._model, parts, absent, self._floats):
                self._tensors.put(key, made)
        stored = {key: name for key in expected if (name := self._stored(key))}
        if missing := [key for key in expected if key not in stored]:
            raise NVFP4Error(f"{self._folder} lacks {listed(missing)}. {self._remedy}")
        spare = self._unread - {*stored.values()}
        if extra := sorted(name for name in spare if not self._is_optional(name)):
            raise NVFP4Error(f"The model has no place for {listed(extra)}. {_SAME_MODEL}")

        first: dict[int, str] = {}  # the stored name for each of the model's tensors
        read: dict[object, Tensor] = {}  # what the model or the file ties stays one tensor
        for key, name in stored.items():
            own, spec = expected[key], self._tensors.specs[name]
            is_alike = own.is_floating_point() == spec.dtype.is_floating_point
            if not (nn.parameter.is_lazy(own) or (is_alike and own.shape == spec.shape)):
                raise NVFP4Error(f"{name} is {spec}; the model's is {describe(own)}. {_SAME_MODEL}")
            if first.setdefault(id(own), name) != name:
                self._check_alike(name, first[id(own)])
            if (values := read.get(name, read.get(id(own)))) is None:
                values = self._tensors.read(name)
                values = values.to(self._place(own)) if self.assigns else values
                if isinstance(own, nn.Parameter):
                    values = nn.Parameter(values, own.requires_grad)
            state[key] = read[name] = read[id(own)] = values
        return state

    def unlisted(self) -> list[tuple[nn.Module, str, Tensor]]:
        """Values for the tensors that are in no state dict.

        Those that have some get them too: theirs may be random, or left by `to_empty`.
        """
        found, known = [], set(map(id, self._model.buffers()))
        for name, module, leaf, own in unlisted_tensors(self._model):
            known.add(id(own))
            values = None
            if name in self._unlisted.specs:
                values = self._unlisted.read(name)
            elif own.is_meta or not [*module.parameters()]:  # which it would reset
                values = pretrained.initial_buffer(self._model, name)
            if not own.is_meta:
                if values is not None and values.shape == own.shape:  # or else it is a cache
                    found.append((module, leaf, values.to(own)))
            elif values is None:
                raise self._no_values(name)
            else:
                is_buffer = leaf in module._buffers  # .to() would leave an attribute on the CPU too
                found.append((module, leaf, values.to(self._place(own)) if is_buffer else values))
        for name, held in unregistered(self._model):  # such as one in a list
            if isinstance(held, Tensor) and held.is_meta and id(held) not in known:
                raise self._no_values(name)
        return found

    def _is_optional(self, name: str) -> bool:
        """Whether only an engine uses it, or transformers passes it over, like a draft head."""
        patterns = [r"\.input_scale$"]
        if pretrained.is_pretrained(model := cast(Any, self._model)):
            patterns += OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())
        return any(re.search(each, name) for each in patterns) or bool(attention_scale_names(name))

    def _no_values(self, name: str) -> NVFP4Error:
        return NVFP4Error(
            f"{name} is on the meta device, and {self._folder} has no values for it. Build the "
            "model under accelerate.init_empty_weights(), which keeps such tensors."
        )

    def _check_alike(self, name: str, twin: str) -> None:
        """The model has one place for both. They are compared as bytes, which any type allows."""
        self._unread.discard(name)
        if twin not in self._tensors.specs or not torch.equal(
            *(self._tensors.read(each).flatten().view(torch.uint8) for each in (name, twin))
        ):
            raise NVFP4Error(f"The model ties {name} to {twin}, but they differ. {_SAME_MODEL}")

    def _needs_floats(self, linear: nn.Linear, names: list[str]) -> bool:
        """Whether it is tied, has a class with its own forward, or gives the model a type."""
        is_odd = floats.difference(linear) != floats.attachment(linear)
        is_tied = self._uses[id(linear.weight)] > len(names)
        return is_odd or is_tied or takes_weight_type(self._model, names[0])

    def _linear(self, linear: Any, start: str, settings: Mapping[str, str]) -> nn.Module:
        if reason := NVFP4Linear.objection(linear) or floats.loss_in_swap(linear):
            raise _cannot_swap(start, reason)
        rows, columns = floats.matrix_of(linear).shape
        codes, scales, global_scale = (self._read(start + kind) for kind in STORED_NAMES)
        shape = codes.shape[:1], 2 * codes.shape[-1] if codes.ndim else 0
        width = (self._config.in_features or {}).get(start.removesuffix("."), columns)
        if (*shape, width) != ((rows,), padded_columns(columns), columns):
            raise NVFP4Error(
                f"{start}weight is {describe(codes)}, and not the codes of the model's {rows} x "
                f"{columns} matrix. {_SAME_MODEL}"
            )
        weight = NVFP4Weight.from_stored(codes, scales, global_scale, columns, start)
        weight.check_padding(start)
        weight = weight.to(self._place(linear.weight))
        return NVFP4Linear.from_weight(weight, None, dtype=linear.weight.dtype, **settings)

    def _floats(self, name: str) -> Tensor:
        """A stored tensor, dequantized if it is NVFP4."""
        if f"{name}_scale_2" not in self._tensors.specs:
            return self._read(name)
        start = name.removesuffix("weight")
        codes, scales, global_scale = (self._read(start + kind) for kind in STORED_NAMES)
        width = (self._config.in_features or {}).get(start.removesuffix("."))
        weight = NVFP4Weight.from_stored(codes, scales, global_scale, width, start)
        weight.check_padding(start)
        self.widened.append(name)
        shape = weight.out_features, weight.in_features
        matrix = codes.new_empty(shape, dtype=self._usual_type)
        for span in row_spans(*shape, _CHUNK_WEIGHTS):
            matrix[span] = weight.rows(span).dequantize()
        return matrix

    @cached_property
    def _usual_type(self) -> torch.dtype:
        """That of most of the floats that the model will have."""
        own = map(Spec.of, self._model.parameters())
        specs = self._tensors.specs.values() if self.assigns else own
        return mode([x.dtype for x in specs if x.is_wide_float and x.numel > 1] or [torch.float32])

    def _experts(self, module: Any, start: str, settings: Mapping[str, str]) -> nn.Module:
        if (fused := FusedExperts.of(module)) is None or floats.attachment(module):
            raise NVFP4Error(
                f"The experts {start}* are quantized, but this {type(module).__name__} does more "
                f"than NVFP4Experts. {self._remedy}"
            )
        fused = fused.numbered() if f"{start}0.w2.weight" in self._tensors.specs else fused
        experts = fused.blank(**settings)
        stored = {key: self._read(key) for key in experts.state_dict(prefix=start)}
        experts._load_stored(stored, start, torch.device(self._place(module.down_proj)), False)
        return experts if self.assigns else experts.to(module.down_proj.dtype)

    def _place(self, own: Tensor) -> torch.device | str:
        if self._device is not None:
            return self._device
        return "cpu" if own.is_meta else own.device

    def _find(self, names: list[str], probe: str, signs: Collection[str]) -> list[str]:
        """The starts of a module's stored names under which the folder has one of `signs`."""
        keys = [f"{name}.{probe}".removeprefix(".") for name in names]
        spellings = dict.fromkeys([*keys, *(self._renamed.get(key, key) for key in keys)])
        starts = [key.removesuffix(probe) for key in spellings]
        return [s for s in starts if any(s + sign in self._tensors.specs for sign in signs)]

    def _stored(self, key: str) -> str | None:
        """The folder's name for a tensor of the model, or for one that is tied to it."""
        twins = [key, self._tied.get(key), *(a for a, b in self._tied.items() if b == key)]
        names = (name for twin in twins if twin for name in (twin, self._renamed.get(twin)))
        return next((name for name in names if name in self._tensors.specs), None)

    def _read(self, name: str) -> Tensor:
        if name not in self._tensors.specs:
            raise NVFP4Error(f"{self._folder} lacks {name!r}. {REMEDY}")
        self._unread.discard(name)
        return self._tensors.read(name)

    def _note(self, key: str) -> dict[str, Any]:
        try:
            note = json.loads(self._tensors.notes.get(key, "{}")).items()
            return {name: x if key == EXTRA_STATE else str(x) for name, x in note}
        except (ValueError, AttributeError):
            raise NVFP4Error(f"The metadata {key} in {self._folder} is damaged. {REMEDY}") from None


def _cannot_swap(start: str, reason: str) -> NVFP4Error:
    return NVFP4Error(
        f"{start}weight is quantized, but that layer cannot be swapped: {reason}. Load first, and "
        "change the layer afterwards."
    )
