"""load: fill any module, even one on the meta device, from a folder in the stored format."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear import floats
from nvfp4_linear.backends import check_settings
from nvfp4_linear.checkpoint.experts import DOWN, NUMBERED
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import padded_columns
from nvfp4_linear.layer import QuantizedLayer
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.messages import listed
from nvfp4_linear.model import pretrained
from nvfp4_linear.model.fused_experts import FusedExperts
from nvfp4_linear.model.quantizing import Model, logger
from nvfp4_linear.model.saved import SAME_MODEL, Saved
from nvfp4_linear.model.saving import ACTIVATIONS, EXTRA_STATE, unlisted_tensors
from nvfp4_linear.model.structure import (
    names_of_modules,
    other_holders,
    swap,
    unregistered,
    unwrapped,
)
from nvfp4_linear.model.weight_reads import takes_weight_type
from nvfp4_linear.precision import settle
from nvfp4_linear.weight import STORED_NAMES, describe

_SCALES = STORED_NAMES[1:]
_EXPERT_SCALES = [f"0.{down}.{kind}" for down in (DOWN, NUMBERED[DOWN]) for kind in _SCALES]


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
    with unwrapped(model) as root, pretrained.swapping(root):
        _fill(root, _Loader(root, Path(path), device, holders), backend, activations)
        if device is not None:
            root.to(device)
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
    if widened := loader.saved.widened:
        logger.warning("load holds %s as floats, as the model needs", listed(widened))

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
        self._model, self._device, self._holders = model, device, holders
        self._expected = model.state_dict(keep_vars=True)
        self._uses = Counter(map(id, self._expected.values()))
        self.assigns = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        self.saved = Saved(folder, model, self._expected, self.assigns)
        self._activations = self.saved.note(ACTIVATIONS)
        is_pretrained = pretrained.is_pretrained(model)
        self._remedy = f"{SAME_MODEL} Or use from_pretrained." if is_pretrained else SAME_MODEL

    def activations(self, layer: str) -> str | None:
        return self._activations.get(layer) or self.saved.config.setting

    def quantized(
        self, module: Any, names: list[str], settings: Mapping[str, str]
    ) -> nn.Module | None:
        """A new layer, if the folder has this float module quantized under any of its names."""
        if isinstance(module, QuantizedLayer):
            return None
        if (is_table := isinstance(module, nn.Embedding)) or floats.is_linear(module):
            prefixes = self.saved.prefixes(names, _SCALES)
        elif DOWN in module._parameters:
            prefixes = self.saved.prefixes(names, _EXPERT_SCALES)
        else:
            return None
        if not prefixes:
            return None
        prefix, *copies = prefixes
        if names == [""]:
            raise NVFP4Error("A lone layer cannot be swapped in place; load into an NVFP4Linear.")
        if module in self._holders:
            raise _cannot_swap(prefix, f"{self._holders[module]} holds it too")
        for copy in copies:
            self.saved.check_copy(copy, prefix)
        if is_table or (isinstance(module, nn.Linear) and self._needs_floats(module, names)):
            self.saved.widen(f"{prefix}weight")
            return None
        read = self._linear if floats.is_linear(module) else self._experts
        return read(module, prefix, settings)

    def rest(self, swapped: Mapping[nn.Module, list[str]]) -> dict[str, Any]:
        """The model's state, less what the layers that take the place of `swapped` hold."""
        replaced = {
            f"{name}.{leaf}"
            for module, names in swapped.items()
            for name in names
            for leaf in (["weight"] if floats.is_linear(module) else module.state_dict())
        }
        expected = {key: own for key, own in self._expected.items() if key not in replaced}
        saved = self.saved
        state = {key: x for key, x in saved.note(EXTRA_STATE).items() if key in expected}
        expected = {key: own for key, own in expected.items() if key not in state}
        saved.convert({key for key in expected if not saved.name_of(key)})
        stored = {key: name for key in expected if (name := saved.name_of(key))}
        if missing := [key for key in expected if key not in stored]:
            raise NVFP4Error(f"{saved.folder} lacks {listed(missing)}. {self._remedy}")
        if extra := sorted(saved.unread() - {*stored.values()}):
            raise NVFP4Error(f"The model has no place for {listed(extra)}. {SAME_MODEL}")

        first: dict[int, str] = {}  # the stored name for each of the model's tensors
        read: dict[object, Tensor] = {}  # what the model or the file ties stays one tensor
        for key, name in stored.items():
            own, spec = expected[key], saved.specs[name]
            is_alike = own.is_floating_point() == spec.dtype.is_floating_point
            if not (nn.parameter.is_lazy(own) or (is_alike and own.shape == spec.shape)):
                raise NVFP4Error(f"{name} is {spec}; the model's is {describe(own)}. {SAME_MODEL}")
            if first.setdefault(id(own), name) != name:
                saved.check_alike(name, first[id(own)])
            if (values := read.get(name, read.get(id(own)))) is None:
                values = saved.read(name)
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
            if name in self.saved.unlisted.specs:
                values = self.saved.unlisted.read(name)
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

    def _no_values(self, name: str) -> NVFP4Error:
        return NVFP4Error(
            f"{name} is on the meta device, and {self.saved.folder} has no values for it. Build "
            "the model under accelerate.init_empty_weights(), which keeps such tensors."
        )

    def _needs_floats(self, linear: nn.Linear, names: list[str]) -> bool:
        """Whether it is tied, has a class with its own forward, or gives the model a type."""
        is_odd = floats.difference(linear) != floats.attachment(linear)
        is_tied = self._uses[id(linear.weight)] > len(names)
        return is_odd or is_tied or takes_weight_type(self._model, names[0])

    def _linear(self, linear: Any, prefix: str, settings: Mapping[str, str]) -> nn.Module:
        if reason := NVFP4Linear.objection(linear) or floats.loss_in_swap(linear):
            raise _cannot_swap(prefix, reason)
        rows, columns = floats.matrix_of(linear).shape
        codes, shape = self.saved.specs.get(f"{prefix}weight"), (rows, padded_columns(columns) // 2)
        if codes and (codes.shape, self.saved.width(prefix) or columns) != (shape, columns):
            raise NVFP4Error(
                f"{prefix}weight is {codes}, and not the codes of the model's {rows} x {columns} "
                f"matrix. {SAME_MODEL}"
            )
        weight = self.saved.nvfp4(prefix, columns).to(self._place(linear.weight))
        return NVFP4Linear.from_weight(weight, None, dtype=linear.weight.dtype, **settings)

    def _experts(self, module: Any, prefix: str, settings: Mapping[str, str]) -> nn.Module:
        if (fused := FusedExperts.of(module)) is None or floats.attachment(module):
            raise NVFP4Error(
                f"The experts {prefix}* are quantized, but this {type(module).__name__} does more "
                f"than NVFP4Experts. {self._remedy}"
            )
        fused = fused.numbered() if f"{prefix}0.w2.weight" in self.saved.specs else fused
        experts = fused.blank(**settings)
        stored = {key: self.saved.read(key) for key in experts.state_dict(prefix=prefix)}
        experts._load_stored(stored, prefix, torch.device(self._place(module.down_proj)), False)
        return experts if self.assigns else experts.to(module.down_proj.dtype)

    def _place(self, own: Tensor) -> torch.device | str:
        if self._device is not None:
            return self._device
        return "cpu" if own.is_meta else own.device


def _cannot_swap(prefix: str, reason: str) -> NVFP4Error:
    return NVFP4Error(
        f"{prefix}weight is quantized, but that layer cannot be swapped: {reason}. Load first, and "
        "change the layer afterwards."
    )
