"""Which of a layer's experts this rank holds, and which rows and columns of each.

Expert parallelism gives a rank whole experts. Tensor parallelism gives it a run of the intermediate
size of every expert: rows of gate and up, and columns of down.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from nvfp4_linear.format import BLOCK
from nvfp4_tl.vllm.shard import refuse_cut_blocks
from nvfp4_tl.vllm_internals import RoutedExperts

UP, DOWN = "w13", "w2"  # how the names of vLLM's parameters begin


@dataclass(frozen=True)
class Part:
    """An expert's gate, up or down matrix."""

    leaf: str  # the end of its name in the checkpoint
    projection: str  # UP or DOWN
    index: int  # among the parts that the projection stacks
    stored_rows: int
    stored_columns: int  # before any padding
    rows: range  # this rank's, of the stored matrix
    columns: range

    @property
    def blocks(self) -> range:
        return range(self.columns.start // BLOCK, -(-self.columns.stop // BLOCK))

    @property
    def place(self) -> slice:
        """Where its rows lie in the projection."""
        return slice(self.index * len(self.rows), (self.index + 1) * len(self.rows))

    def cut_rows(self, stored: Tensor) -> Tensor:
        return stored[self.rows.start : self.rows.stop]

    def cut_blocks(self, stored: Tensor, per_block: int) -> Tensor:
        """This rank's share of a matrix that has `per_block` elements for each 16 columns."""
        start, stop = self.blocks.start * per_block, self.blocks.stop * per_block
        return self.cut_rows(stored)[:, start:stop]


@dataclass(frozen=True)
class Share:
    mixture: str  # the checkpoint's name for the layer, which ends in "experts"
    experts: Sequence[int]  # the model's numbers for those that this rank holds, in its order
    parts: dict[str, Part]  # by vLLM's shard id: w1 is the gate, or the up of ungated experts
    adds_down_bias: bool  # the ranks' outputs are summed, so only one does
    stored_count: int  # numbers from here on are the load balancer's replicas, of 0 onwards

    @classmethod
    def of(cls, layer: RoutedExperts, mixture: str, is_numbered: bool) -> Self:
        """With `is_numbered`, the checkpoint calls the parts w1, w3 and w2."""
        moe = layer.moe_config
        hidden, inner = moe.hidden_dim, moe.intermediate_size
        width = moe.intermediate_size_per_partition
        refuse_cut_blocks(mixture, inner, width)
        own, whole = range(moe.tp_rank * width, (moe.tp_rank + 1) * width), range(hidden)

        leaves = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name}
        leaves = {shard: leaf for shard, leaf in leaves.items() if leaf}
        parts = {
            shard: Part(shard if is_numbered else leaf, UP, index, inner, hidden, own, whole)
            for index, (shard, leaf) in enumerate(leaves.items())
        }
        down = "w2" if is_numbered else layer.ckpt_down_proj_name
        parts["w2"] = Part(down, DOWN, 0, hidden, inner, whole, own)

        places = range(moe.num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        held = sorted((place, expert) for expert, place in enumerate(places) if place >= 0)
        experts = [expert for _, expert in held]
        return cls(mixture, experts, parts, moe.tp_rank == 0, moe.num_logical_experts)

    def parts_of(self, projection: str) -> list[Part]:
        return [part for part in self.parts.values() if part.projection == projection]

    def name(self, place: int, part: Part) -> str:
        """The checkpoint's layer for a part of the expert that this rank holds at `place`."""
        return f"{self.mixture}.{self.experts[place] % self.stored_count}.{part.leaf}"
