"""The custom ops of a serving step, which are for inference only.

    torch.ops.nvfp4_tl.fused_linear(<as for linear>, steps, residual, norm_weight, squares, eps,
                                    kind) -> y, new residual, squares
    torch.ops.nvfp4_tl.rescore(logits, x, weight, bias, backend)

fusion.py states the first, and shortlist.py the second. A result that no step gives is empty.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear import ops
from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.fusion import Fusion, Step, output_width, squares_shape
from nvfp4_linear.moe import Activation
from nvfp4_linear.weight import describe

_library = torch.library.Library("nvfp4_tl", "FRAGMENT")
_library.define(
    "fused_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor weight_scale_2, "
    "Tensor? bias, int out_features, str backend, bool batch_invariant, str activations, "
    "int steps, Tensor? residual, Tensor? norm_weight, Tensor? squares, "
    "float eps, str kind) -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "rescore(Tensor(a!) logits, Tensor x, Tensor weight, Tensor? bias, str backend) -> ()"
)
fused_linear = torch.ops.nvfp4_tl.fused_linear.default
rescore = torch.ops.nvfp4_tl.rescore.default
_activation = functools.cache(Activation)


def _checked_fusion(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, *rest: Any
) -> Fusion:
    value, residual, norm_weight, squares, eps, kind = rest
    ops.check_inputs(x, weight, bias, rows)
    steps, (tokens, columns) = Step(value), x.shape
    expected = []
    if steps & (Step.ADD | Step.ADD_NORM):
        width = rows if Step.ADD in steps else columns
        expected += [(residual, (tokens, width), x.dtype), (norm_weight, (width,), x.dtype)]
    if Step.NORMALIZE in steps:
        expected += [(squares, squares_shape(tokens, columns), torch.float32)]
    for tensor, shape, dtype in expected:
        wanted = shape, dtype, x.device
        if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != wanted:
            found = "nothing" if tensor is None else f"{describe(tensor)} on {tensor.device}"
            raise NVFP4Error(
                f"{steps.name} was given {found}; expected {dtype} {list(shape)} on {x.device}."
            )
    return Fusion(steps, residual, norm_weight, squares, eps, _activation(kind))


def _fused_linear(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    if not x.numel():
        return _fused_linear_fake(x, *arguments)
    prepared = Prepared(*arguments[:3])
    bias, rows, backend, batch_invariant, activations, *rest = arguments[3:]
    fusion = _checked_fusion(x, prepared.weight, bias, rows, *rest)
    settings = batch_invariant, activations, fusion
    results = BACKENDS[backend].fused_linear(x, prepared, bias, rows, *settings)
    return tuple(x.new_empty(0) if result is None else result for result in results)


def _fused_linear_fake(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    weight, _, _, bias, rows, _, _, _, *rest = arguments
    steps, residual, *_ = _checked_fusion(x, weight, bias, rows, *rest)
    tokens, adds = x.shape[0], residual is not None and steps & (Step.ADD | Step.ADD_NORM)
    squares = x.new_empty(squares_shape(tokens, rows), dtype=torch.float32)
    return (
        x.new_empty(tokens, output_width(rows, steps)),
        x.new_empty(residual.shape if adds and residual is not None else 0),
        squares if Step.ADD in steps else x.new_empty(0),
    )


def _rescore(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> None:
    _rescore_fake(logits, x, weight, bias, backend)
    if logits.numel():
        BACKENDS[backend].rescore(logits, x, weight, bias)


def _rescore_fake(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, _: str) -> None:
    ops.check_inputs(x, weight, bias, len(weight))
    fits = x.shape[1:] == weight.shape[1:] and logits.shape == (x.shape[0], len(weight))
    if not fits or not logits.dtype == x.dtype == weight.dtype or logits.device != x.device:
        raise NVFP4Error(
            f"The logits are {describe(logits)}, the input {describe(x)} and the head "
            f"{describe(weight)}; expected [M, V], [M, K] and [V, K], of one type and device."
        )


_library.impl("fused_linear", _fused_linear, "CompositeExplicitAutograd")
_library.impl("rescore", _rescore, "CompositeExplicitAutograd")
torch.library.register_fake(fused_linear, _fused_linear_fake, lib=_library)
torch.library.register_fake(rescore, _rescore_fake, lib=_library)
