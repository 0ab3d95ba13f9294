"""Experts as transformers holds them, in 3-D parameters, and the layer that takes their place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from nvfp4_linear.experts import NVFP4Experts
from nvfp4_linear.model.activation_probe import activation_of, alternates
from nvfp4_linear.moe import Activation

_STACKS = "gate_up_proj", "up_proj", "down_proj"
_PARAMETERS = {*_STACKS, *(f"{stack}_bias" for stack in _STACKS)}
_PRESORTED = "Llama4TextExperts"
NORM = "post_expert_norm"


class Experts(NVFP4Experts):
    """Takes its arguments under the names that transformers' own experts give them."""

    post_expert_norm: nn.Module  # if it has one: of each expert's output, before that is weighted

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        ids, weights = _routing(hidden_states, self.num_experts, top_k_index, top_k_weights)
        if NORM not in self._modules:
            return super().forward(hidden_states, ids, weights)
        x, weights = hidden_states[:, None].expand(*ids.shape, -1), weights[..., None]
        y = super().forward(x, ids[..., None], torch.ones_like(weights))
        return (self.post_expert_norm(y) * weights).sum(dim=1).to(y.dtype)


def _routing(
    x: Tensor, count: int, ids: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Llama 4 gives none: its input is an equal run of weighted rows for each expert."""
    if ids is None or weights is None:
        ids = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)[:, None]
        weights = torch.ones_like(ids, dtype=torch.float32)
    return ids, weights


@dataclass(frozen=True)
class FusedExperts:
    """A float module of experts, as single layers under their stored names."""

    module: Any
    activation: Activation
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    @classmethod
    def of(cls, module: Any, with_norm: bool = False) -> Self | None:
        """None unless NVFP4Experts can compute what `module` does. It may be on the meta device."""
        kind = type(module)
        # transformers wraps the forward of experts that its own kernels may stand in for.
        is_usual = hasattr(module, "has_gate") and hasattr(kind.forward, "__wrapped__")
        if not (is_usual or kind.__name__ == _PRESORTED):
            return None
        held = {name for name, _ in module.named_parameters() if not name.startswith(NORM)}
        if not {"down_proj"} < held <= _PARAMETERS or getattr(module, "_is_expert_parallel", False):
            return None
        if getattr(module, f"has_{NORM}", False) and not with_norm:  # which the caller must hand on
            return None
        if (activation := activation_of(module)) is None:
            return None
        return cls(module, activation, cls.names[-1 - activation.parts :])

    def numbered(self) -> Self:
        """With the names that Mixtral and its kin store."""
        names = ("w1", "w3", "w2") if self.activation.gated else ("w1", "w2")
        return type(self)(self.module, self.activation, names)

    def layers(self) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """Each single layer's name within the module, and views of its [out, in] and its bias."""
        is_gated = self.activation.gated
        first, inner = "gate_up_proj" if is_gated else "up_proj", self._stack("down_proj").shape[2]
        spans = [slice(None)]
        if is_gated and alternates(self.module):
            spans = [slice(0, None, 2), slice(1, None, 2)]
        elif is_gated:
            spans = [slice(None, inner), slice(inner, None)]
        parts = [*((first, span) for span in spans), ("down_proj", slice(None))]
        for expert in range(len(self.module.down_proj)):
            for name, (stack, rows) in zip(self.names, parts, strict=True):
                biases = getattr(self.module, f"{stack}_bias", None)
                bias = None if biases is None else biases.detach()[expert, rows]
                yield f"{expert}.{name}", self._stack(stack)[expert, rows], bias

    def blank(self, backend: str = "auto", activations: str = "auto") -> Experts:
        """The quantized layer, on the meta device."""
        down = self._stack("down_proj")
        has_bias = getattr(self.module, "down_proj_bias", None) is not None
        count, hidden_size, inner = down.shape
        layer = Experts(
            *(count, hidden_size, inner, has_bias, "meta", down.dtype),
            activation=self.activation,
            names=self.names,
            backend=backend,
            activations=activations,
        )
        return layer.train(self.module.training)

    def split(self) -> "SplitExperts":
        """A stand-in whose linears are views of the module's parameters."""
        experts: list[dict[str, nn.Module]] = [{} for _ in self.module.down_proj]
        for name, matrix, bias in self.layers():
            number, leaf = name.split(".")
            linear = nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
            experts[int(number)][leaf] = linear
            linear.weight = nn.Parameter(matrix, requires_grad=False)
            if bias is not None:
                linear.bias = nn.Parameter(bias, requires_grad=False)
        return SplitExperts(experts, self.activation.apply)

    def _stack(self, name: str) -> Tensor:
        stack = getattr(self.module, name).detach()
        return stack.mT if getattr(self.module, "is_transposed", True) else stack


class SplitExperts(nn.Module):
    """Computes what fused experts do, through linears that calibration can watch.

    Each expert's layers are in the order gate (if gated), up, down. `activate` takes the outputs of
    the first two side by side, or else `interleaved`.
    """

    def __init__(
        self,
        experts: Sequence[Mapping[str, nn.Module]],
        activate: Callable[[Tensor], Tensor],
        interleaved: bool = False,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self._count, self._activate, self._interleaved = len(experts), activate, interleaved
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers))
        self.post_expert_norm = norm or nn.Identity()

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        ids, weights = _routing(hidden_states, self._count, top_k_index, top_k_weights)
        if top_k_index is None:  # Llama 4's rows are zeros where a token is not routed
            ids = ids.where(hidden_states.any(dim=1, keepdim=True), -1)
        y = torch.zeros_like(hidden_states)
        for number in ids.unique().tolist():
            if 0 <= number < self._count:
                tokens, slots = torch.where(ids == number)
                answer = self._run(number, hidden_states[tokens]) * weights[tokens, slots, None]
                y.index_add_(0, tokens, answer.to(y.dtype))
        return y

    def _run(self, number: int, x: Tensor) -> Tensor:
        *ups, down = self.get_submodule(str(number)).children()
        parts = torch.stack([up(x) for up in ups], dim=2 if self._interleaved else 1)
        return self.post_expert_norm(down(self._activate(parts.flatten(1))))
