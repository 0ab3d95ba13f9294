"""A folder's tensors, as one model asks for them. Reading changes nothing in the model."""

import json
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.names import attention_scale_names
from nvfp4_linear.checkpoint.strays import passed_over
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.model import pretrained
from nvfp4_linear.model.folder import read_folder
from nvfp4_linear.model.key_mapping import KeyMapping
from nvfp4_linear.model.saving import EXTRA_STATE, TIED
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight

SAME_MODEL = "Build the model as it was before it was quantized and saved."
_SCALE = re.compile(r"\.(weight|input)_scale(_2)?$")


class Saved:
    """A key is a name in the model's state dict. The folder may have another for it."""

    def __init__(self, folder: Path, model: Any, keys: Collection[str], assigns: bool) -> None:
        """With `assigns`, the model takes the stored tensors themselves, and so their types."""
        self.folder, self._model, self._assigns = folder, model, assigns
        self.config, self._tensors, self.unlisted = read_folder(folder)
        self.specs = self._tensors.specs  # with those of the tensors that were made from them
        self.widened: list[str] = []  # the weights that were dequantized
        self._made: dict[str, Tensor] = {}
        self._unread = set(self.specs)
        self._tied = self.note(TIED) or getattr(model, "all_tied_weights_keys", {})
        self._names = pretrained.stored_names(model, keys)
        for own, mixture in pretrained.stored_mixtures(model).items():
            self._names[f"{own}.weight"] = f"{mixture}.weight"  # as if it were one layer
        base = f"{getattr(model, 'base_model_prefix', '')}."
        if not any(name.startswith(base) for name in self.specs):  # as in GPT-2's files
            self._names = {key: name.removeprefix(base) for key, name in self._names.items()}

    def name_of(self, key: str) -> str | None:
        """The folder's name for a tensor of the model, or for one that is tied to it."""
        twins = [key, self._tied.get(key), *(a for a, b in self._tied.items() if b == key)]
        names = (name for twin in twins if twin for name in (twin, self._names.get(twin)))
        return next((name for name in names if name in self.specs), None)

    def prefixes(self, modules: list[str], signs: Collection[str]) -> list[str]:
        """Those of a module's stored names under which the folder has one of `signs`."""
        keys = [f"{name}.weight".removeprefix(".") for name in modules]
        spellings = dict.fromkeys([*keys, *(self._names.get(key, key) for key in keys)])
        prefixes = [name.removesuffix("weight") for name in spellings]
        return [p for p in prefixes if any(p + sign in self.specs for sign in signs)]

    def read(self, name: str) -> Tensor:
        if name not in self.specs:
            raise NVFP4Error(f"{self.folder} lacks {name!r}. {REMEDY}")
        self._unread.discard(name)
        return self._made[name] if name in self._made else self._tensors.read(name)

    def width(self, prefix: str) -> int | None:
        return (self.config.in_features or {}).get(prefix.removesuffix("."))

    def nvfp4(self, prefix: str, columns: int | None) -> NVFP4Weight:
        codes, scales, global_scale = (self.read(prefix + kind) for kind in STORED_NAMES)
        weight = NVFP4Weight.from_stored(codes, scales, global_scale, columns, prefix)
        weight.check_padding(prefix)
        return weight

    def widen(self, name: str) -> None:
        """From now on, this NVFP4 weight is read as floats."""
        self._hold(name, self._floats(name))

    def convert(self, keys: Collection[str]) -> None:
        """Make those of these tensors that `from_pretrained` merges or splits from stored ones."""
        if not (keys and pretrained.is_pretrained(self._model)):
            return
        parts = (name for name in self._unread if not _SCALE.search(name))
        for key, conversion in KeyMapping(self._model).conversions(parts).items():
            try:
                made = conversion.run(self._floats) if key in keys else {}
            except NVFP4Error:
                raise
            except (RuntimeError, ValueError, KeyError) as error:
                message = f"The stored parts of {key} do not fit ({error}). {REMEDY}"
                raise NVFP4Error(message) from None
            for own, tensor in made.items():
                self._hold(own, tensor)

    def check_alike(self, name: str, twin: str) -> None:
        """The model has one place for both. They are compared as bytes, which any type allows."""
        read = (self.read(each).flatten().view(torch.uint8) for each in (name, twin))
        if twin not in self.specs or not torch.equal(*read):
            raise NVFP4Error(f"The model ties {name} to {twin}, but they differ. {SAME_MODEL}")

    def check_copy(self, copy: str, prefix: str) -> None:
        """Of a layer that the model holds under several names."""
        for name in [name for name in self._unread if name.startswith(copy)]:
            self.check_alike(name, prefix + name.removeprefix(copy))

    def unread(self) -> set[str]:
        """Less those that only an engine uses, or that transformers passes over."""
        patterns = [r"\.input_scale$"]
        if pretrained.is_pretrained(self._model):
            patterns += passed_over(self._model)
        optional = re.compile("|".join(patterns))
        return {n for n in self._unread if not (optional.search(n) or attention_scale_names(n))}

    def note(self, key: str) -> dict[str, Any]:
        try:
            note = json.loads(self._tensors.notes.get(key, "{}")).items()
            return {name: x if key == EXTRA_STATE else str(x) for name, x in note}
        except (ValueError, AttributeError):
            raise NVFP4Error(f"The metadata {key} in {self.folder} is damaged. {REMEDY}") from None

    def _hold(self, name: str, tensor: Tensor) -> None:
        self.specs[name], self._made[name] = Spec.of(tensor), tensor.contiguous()

    def _floats(self, name: str) -> Tensor:
        if f"{name}_scale_2" not in self.specs:
            return self.read(name)
        self.widened.append(name)
        prefix = name.removesuffix("weight")
        return self.nvfp4(prefix, self.width(prefix)).to_floats(self._usual_type)

    @cached_property
    def _usual_type(self) -> torch.dtype:
        """That of most of the floats that the model will have."""
        own = [*self._model.parameters(), *self._model.buffers()]
        specs = self.specs.values() if self._assigns else map(Spec.of, own)
        return mode([x.dtype for x in specs if x.is_wide_float and x.numel > 1] or [torch.float32])
