"""How one rank's share of a linear, which may fuse several, maps onto the checkpoint's layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK
from nvfp4_tl.vllm_internals import (
    LinearBase,
    QKVParallelLinear,
    StackedColumnParallelLinear,
)

# How vLLM addresses a tensor to a linear: to one part, to a run of parts, or (None) to all.
PartId = str | int | tuple[int, ...] | None


@dataclass(frozen=True)
class Part:
    """One of the matrices that a linear stacks. A linear that is not fused has one part."""

    index: int
    id: PartId
    name: str  # its layer in the checkpoint
    stored_rows: int  # in the checkpoint, before the ranks share it
    rows: slice  # where this rank's share lies in the fused matrix


@dataclass(frozen=True)
class Shard:
    """The [rows, columns] of a linear that this rank multiplies by."""

    name: str
    parts: list[Part]
    rows: int
    columns: int
    stored_columns: int  # in the checkpoint, before any padding

    @classmethod
    def of(cls, layer: LinearBase, names: Sequence[str], widths: list[int], columns: int) -> Self:
        """`names` is the layer's `Layers.sources`, and `widths` each part's rows here."""
        refuse_cut_blocks(layer.prefix, layer.input_size, columns)
        parts = _parts(layer, names, widths)
        return cls(layer.prefix, parts, sum(widths), columns, layer.input_size)

    def parts_for(self, part_id: PartId) -> list[Part]:
        ids = part_id if isinstance(part_id, tuple) else (part_id,)
        return [part for part in self.parts if part_id is None or part.id in ids]

    def stored_name(self, part_id: PartId) -> str:
        """The layer that a tensor so addressed belongs to in the checkpoint."""
        names = {part.name for part in self.parts_for(part_id)}
        return names.pop() if len(names) == 1 else self.name

    def stored_rows(self, part_id: PartId) -> int:
        return sum(part.stored_rows for part in self.parts_for(part_id))


def _parts(layer: LinearBase, names: Sequence[str], widths: list[int]) -> list[Part]:
    whole = names[0] if len(names) == 1 else layer.prefix
    if not isinstance(layer, StackedColumnParallelLinear):
        stored_rows = getattr(layer, "org_vocab_size", layer.output_size)  # vLLM pads a head
        return [Part(0, None, whole, stored_rows, slice(0, sum(widths)))]
    if len(names) != len(layer.shard_ids):  # fused in the checkpoint too
        names = [whole] * len(layer.shard_ids)
    edges = [0, *accumulate(widths)]
    parts = []
    for index, part_id in enumerate(layer.shard_ids):
        stored_rows = layer.output_sizes[index]
        if isinstance(layer, QKVParallelLinear) and part_id != "q":
            stored_rows //= layer.num_kv_head_replicas  # with few KV heads, ranks hold copies
        rows = slice(edges[index], edges[index + 1])
        parts.append(Part(index, part_id, names[index], stored_rows, rows))
    return parts


def refuse_cut_blocks(name: str, stored_columns: int, columns: int) -> None:
    """Refuse a tensor-parallel size that leaves a rank part of a block."""
    if columns == stored_columns or columns % BLOCK == 0:
        return
    sizes = [1] + [size for size in range(2, 65) if stored_columns % (size * BLOCK) == 0]
    raise NVFP4Error(
        f"{name}: {stored_columns} columns over {stored_columns // columns} ranks leave {columns} "
        f"on each, but NVFP4 needs whole blocks of {BLOCK}. For this layer, "
        f"--tensor-parallel-size can be {', '.join(map(str, sizes))}."
    )
