"""What a checkpoint's files hold, under the names that a transformers model gives it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.base import OUR_NAMES

OPTIONAL_SCALES = (OUR_NAMES.input_scale, "k_scale", "v_scale")
SINGLE_EXPERT = re.compile(r"(?P<mixture>.*\.experts)\.\d+\.(?P<leaf>[^.]+)")
_DTYPES = {"weight": ("U8",), "weight_scale": ("U32",), "weight_scale_2": ("F32",)}
_FLOATS = ("BF16", "F16", "F32")


class Entry(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: list[int]
    path: str


class Contents:
    """At first only the headers are read, and the optional scales, which no layer holds."""

    def __init__(self, model: PreTrainedModel, files: Iterable[str]) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, WeightConverter)]
        self._prefix, self._expected = model.base_model_prefix, model.state_dict()
        self._entries: dict[str, Entry] = {}
        self.optional_scales: dict[str, Tensor] = {}
        for path in files:
            with safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    view = file.get_slice(name)
                    self._entries[name] = Entry(view.get_dtype(), view.get_shape(), path)
                    if name.rpartition(".")[2] in OPTIONAL_SCALES:
                        self.optional_scales[name] = file.get_tensor(name).clone()

    def quantized_layers(self) -> list[str]:
        """Those with any sign of it, so that one with a tensor missing is not taken for floats."""
        parts = ((*name.rpartition(".")[::2], entry.dtype) for name, entry in self._entries.items())
        signs = (
            layer
            for layer, kind, dtype in parts
            if kind in ("weight_scale", "weight_scale_2") or (kind, dtype) == ("weight", "U8")
        )
        return list(dict.fromkeys(signs))

    def mixtures(self) -> dict[str, set[str]]:
        """Each mixture that has quantized experts, and what their layers are called."""
        leaves = defaultdict(set)
        for match in filter(None, map(SINGLE_EXPERT.fullmatch, self.quantized_layers())):
            leaves[match["mixture"]].add(match["leaf"])
        return leaves

    def check(self, layer: str, expected: Mapping[str, Tensor]) -> None:
        """transformers would cast a tensor of the wrong type, and only warn of a missing one."""
        for kind, tensor in expected.items():
            dtypes, shape = _DTYPES.get(kind.rpartition(".")[2], _FLOATS), list(tensor.shape)
            entry = self._entries.get(f"{layer}.{kind}")
            if entry is None or entry.dtype not in dtypes or entry.shape != shape:
                found = f"{entry.dtype} {entry.shape}" if entry else "missing"
                raise NVFP4Error(
                    f"{layer}.{kind} is {found}; expected {' or '.join(dtypes)} {shape}. "
                    "Fetch or quantize the checkpoint again."
                )

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        by_file = defaultdict(list)
        tensors: dict[str, Tensor] = {}
        for name in names:
            by_file[self._entries[name].path].append(name)
        for path, its_names in by_file.items():
            with safe_open(path, framework="pt") as file:
                tensors |= {name: file.get_tensor(name) for name in its_names}
        return tensors

    def fused_name(self, mixture: str) -> str | None:
        """Where the model keeps these experts, if it holds them in 3-D tensors."""
        name = self._renamed(f"{mixture}.down_proj")
        return name.removesuffix(".down_proj") if name in self._expected else None

    def module_name(self, layer: str) -> str | None:
        """Where the model keeps a quantized layer, or None if it has no use for it."""
        name, converter = rename_source_key(
            f"{layer}.weight", self._renamings, self._converters, self._prefix, self._expected
        )
        known = next((n for n in (name, f"{layer}.weight") if n in self._expected), None)
        is_merged = converter is not None and known is not None
        if is_merged or (known is None and self._has_block_of(layer)):
            raise NVFP4Error(
                f"{layer} is quantized, but transformers merges or reshapes it as it loads. "
                "Load a copy made by `weight_tools convert --format bf16`."
            )
        return known and known.removesuffix(".weight")

    def _renamed(self, name: str) -> str:
        return rename_source_key(name, self._renamings, [], self._prefix, self._expected)[0]

    def _has_block_of(self, layer: str) -> bool:
        """Whether `layer` is a single expert's, in a mixture that the model has in another form."""
        if not SINGLE_EXPERT.fullmatch(layer):
            return False
        block = self._renamed(layer).partition(".experts.")[0]
        starts = block, f"{self._prefix}.{block}", block.removeprefix(f"{self._prefix}.")
        return any(name.startswith(tuple(f"{s}." for s in starts)) for name in self._expected)
