"""A checkpoint's index and values, and the names that a transformers model gives its layers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.base import Description
from nvfp4_linear.checkpoint.experts import DOWN, NUMBERED, expert_of
from nvfp4_linear.checkpoint.headers import read_specs
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import Read, misfit, multiplier, part_of
from nvfp4_linear.checkpoint.scheme import Storage
from nvfp4_linear.model.key_mapping import KeyMapping

_CONVERT = "Load a copy made by `weight_tools convert --format bf16`."


class Contents:
    """Reads only the headers, and refuses a checkpoint with any fault."""

    def __init__(
        self, model: PreTrainedModel, description: Description, files: Iterable[str]
    ) -> None:
        self.mapping = KeyMapping(model)
        headers = {path: read_specs(Path(path)) for path in files}
        self._paths = {name: path for path, specs in headers.items() for name in specs}
        stored = {name: headers[path][name] for name, path in self._paths.items()}
        self.index = Index(model.config.to_dict(), description, stored)
        self.index.check()
        linears = (layer for layer in self.index.layers if not expert_of(layer))
        targets = {layer: self.mapping.target(f"{layer}.weight") for layer in linears}
        # For each linear that transformers merges or splits: into what, and by which pattern.
        self.reshaped = {layer: target for layer, target in targets.items() if all(target)}

    def mixtures(self) -> dict[str, set[str]]:
        """Each mixture that has quantized experts, and what their layers are called."""
        leaves = defaultdict(set)
        for expert in filter(None, map(expert_of, self.index.layers)):
            leaves[expert.mixture].add(expert.leaf)
        return leaves

    def check(self, layer: str, rows: int, columns: int, has_bias: bool) -> None:
        """Refuse a layer that is not NVFP4 of the model's sizes."""
        index, name = self.index, f"{layer}.weight"
        if (stored := index.layers.get(layer)) is None:
            raise misfit(name, index.specs.get(name), "NVFP4, like the other experts")
        if stored.scheme.storage != Storage.NVFP4:
            raise NVFP4Error(
                f"{layer} is {stored.scheme}, which transformers cannot hold there. {_CONVERT}"
            )
        if stored.shape[0] != rows or not 0 <= stored.shape[1] - columns < 64:
            raise misfit(name, index.specs[name], f"the codes of a {rows} x {columns} matrix")
        if has_bias and f"{layer}.bias" not in index.specs:
            raise misfit(f"{layer}.bias", None, f"{rows} floats")

    @contextmanager
    def reading(self) -> Iterator[Read]:
        """A way to read the index's tensors, which opens each file once."""
        with ExitStack() as stack:
            files: dict[str, safe_open] = {}

            def read_stored(name: str, index: int | None) -> Tensor:
                if (path := self._paths[name]) not in files:
                    files[path] = stack.enter_context(safe_open(path, framework="pt"))
                tensor = files[path].get_tensor(name)
                return tensor if index is None else tensor[index]

            yield lambda name, _=None: self.index.read(read_stored, name)

    def as_ours(self, read: Read, name: str) -> Tensor:
        """The tensor that has this name in our format, whatever the files call it."""
        layer, part = part_of(name)
        if layer not in self.index.layers:
            return read(name)
        stored = getattr(self.index.layers[layer].parts, part)
        return multiplier(read(stored), stored) if part == "global_scale" else read(stored)

    def holders(self, mixture: str) -> dict[str, range]:
        """Where the model keeps these experts, if it holds them in 3-D tensors."""
        holders = self.mapping.holders(mixture)
        count = sum(map(len, holders.values()))
        beyond = (f"{mixture}.{count}.{leaf}" for leaf in (DOWN, NUMBERED[DOWN]))
        if holders and any(layer in self.index.layers for layer in beyond):
            raise NVFP4Error(f"{mixture} has more experts than the {count} in config.json.")
        return holders

    def module_name(self, layer: str) -> str | None:
        """Where the model keeps a quantized layer, or None if it has no module for it."""
        if layer in self.reshaped:
            return None
        known, pattern = self.mapping.target(f"{layer}.weight")
        if pattern or (known is None and self._has_block_of(layer)):
            raise NVFP4Error(
                f"{layer} is quantized, but transformers merges or reshapes it as it loads. "
                + _CONVERT
            )
        return known and known.removesuffix(".weight")

    def _has_block_of(self, layer: str) -> bool:
        """Whether `layer` is a single expert's, in a mixture that the model has in another form."""
        if not expert_of(layer):
            return False
        block = self.mapping.renamed(layer).partition(".experts.")[0]
        base = f"{self.mapping.model.base_model_prefix}."
        starts = block, base + block, block.removeprefix(base)
        return any(name.startswith(tuple(f"{s}." for s in starts)) for name in self.mapping.state)
