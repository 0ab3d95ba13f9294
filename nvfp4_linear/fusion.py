"""What can be fused into a linear, each stated once in plain PyTorch.

A fused linear is `epilogue(linear(prologue(x)))`. A backend says which steps its kernels have, and
must compute what `fused_linear` does here, up to rounding.

A residual add and an RMSNorm that lie between two linears can be split over both, because the
norm's division is one number a token and so commutes with the second multiply:

    first linear, ADD            h = y + residual;  gives h x norm weight, h, and sums of h^2
    second linear, NORMALIZE     divides each token by the root mean square that the sums give
"""

from collections.abc import Callable
from enum import Flag, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.moe.activation import Activation

SQUARES_WIDTH = 64  # columns of h that share one sum of squares


class Step(Flag):
    NONE = 0
    # Prologues.
    ADD_NORM = auto()  # x = RMSNorm(x + residual) x norm weight
    NORMALIZE = auto()
    # Epilogues.
    ADD = auto()
    ACTIVATE = auto()  # y = activation(gate, up)


class Fusion(NamedTuple):
    """At most one prologue and one epilogue, and what they need. ADD_NORM excludes ADD."""

    steps: Step = Step.NONE
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    squares: Tensor | None = None  # float32 [tokens, K / SQUARES_WIDTH], from the linear before
    eps: float = 0.0
    activation: Activation = Activation()

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> "Fusion":
        inputs = {name: getattr(self, name) for name in ("residual", "norm_weight", "squares")}
        changed: dict[str, Any] = {n: change(t) for n, t in inputs.items() if t is not None}
        return self._replace(**changed)


class Fused(NamedTuple):
    y: Tensor
    residual: Tensor | None = None  # the new one, of ADD_NORM and ADD
    squares: Tensor | None = None  # of ADD


UNFUSED = Fusion()


def output_width(rows: int, steps: Step) -> int:
    return rows // 2 if Step.ACTIVATE in steps else rows


def squares_shape(tokens: int, columns: int) -> tuple[int, int]:
    return tokens, -(-columns // SQUARES_WIDTH)


def fused_linear(linear: Callable[[Tensor], Tensor], x: Tensor, fusion: Fusion) -> Fused:
    steps, residual, norm_weight, squares, eps, activation = fusion
    new_residual = None
    if Step.ADD_NORM in steps:
        assert residual is not None and norm_weight is not None
        new_residual = x + residual
        h = new_residual.float()
        x = (h * _inverse_rms(h.square(), x.shape[1], eps) * norm_weight).to(x.dtype)
    if Step.NORMALIZE in steps:
        assert squares is not None
        y = linear(x * _inverse_rms(squares, x.shape[1], eps)).to(x.dtype)
    else:
        y = linear(x)

    if Step.ADD in steps:
        assert residual is not None and norm_weight is not None
        h = y.float() + residual
        squares = pad(h, (0, -h.shape[1] % SQUARES_WIDTH)).unflatten(1, (-1, SQUARES_WIDTH))
        return Fused((h * norm_weight).to(y.dtype), h.to(y.dtype), squares.square().sum(dim=2))
    return Fused(activation.apply(y) if Step.ACTIVATE in steps else y, new_residual)


def _inverse_rms(squares: Tensor, columns: int, eps: float) -> Tensor:
    return torch.rsqrt(squares.sum(dim=1, keepdim=True) / columns + eps)
