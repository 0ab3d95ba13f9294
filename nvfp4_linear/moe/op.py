"""The torch custom op that runs a layer's experts.

    torch.ops.nvfp4_tl.experts(x, ids, weights, *up, up_bias, *down, down_bias, intermediate_size,
                               *activation.fields, backend, batch_invariant, activations)

    y[m] = sum over t of weights[m, t] * expert[ids[m, t]](x[m])

x is [M, H], ids int32 [M, top] and weights float32 [M, top]; `up` and `down` are what `stack` gave.
An id below 0, or of E or more, adds nothing: that expert is on another rank, or the row is padding.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear import ops
from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.moe.gradients import expert_gradients
from nvfp4_linear.moe.stack import Adapter, Experts
from nvfp4_linear.weight import describe

_library = torch.library.Library("nvfp4_tl", "FRAGMENT")
_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, "
    "Tensor up, Tensor up_scale, Tensor up_scale_2, Tensor? up_bias, "
    "Tensor down, Tensor down_scale, Tensor down_scale_2, Tensor? down_bias, "
    "int intermediate_size, "
    "str kind, bool gated, float gate_limit, float up_limit, float alpha, float offset, "
    "str backend, bool batch_invariant, str activations"
)
_TENSORS = 11  # how many of those come before `intermediate_size`
_library.define(f"experts({_ARGUMENTS}) -> Tensor")
_library.define(f"experts_backward(Tensor grad_y, {_ARGUMENTS}) -> (Tensor, Tensor)")
_op = torch.ops.nvfp4_tl.experts.default
_backward_op = torch.ops.nvfp4_tl.experts_backward.default
_activation = functools.cache(Activation)


def apply_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: str,
    batch_invariant: bool = False,
    activations: str = "auto",
    adapter: Adapter | None = None,
) -> Tensor:
    """The op, or the function behind it when no compiler, tracer or autograd needs to see it.

    An op cannot take an `adapter`, so with one this is for inference only.
    """
    settings = backend, batch_invariant, activations
    if adapter is None and ops.choose_linear(x, experts.up.weight, weights) is ops.linear:
        return _op(x, ids, weights, *flatten(experts), *settings)
    return _run(x, ids, weights, experts, *settings, adapter)


def flatten(experts: Experts) -> tuple[Any, ...]:
    """The op's arguments from `up` to the activation's last field."""
    up, up_bias, down, down_bias, intermediate_size, activation = experts
    return *up, up_bias, *down, down_bias, intermediate_size, *activation.fields


def _unflatten(flat: list[Any]) -> Experts:
    up, down = Prepared(*flat[:3]), Prepared(*flat[4:7])
    return Experts(up, flat[3], down, flat[7], flat[8], _activation(*flat[9:]))


def _check_inputs(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> None:
    device = experts.up.weight.device
    count, hidden_size = experts.down.weight_scale_2.shape
    if x.dtype not in ops.INPUT_DTYPES or x.shape[1:] != (hidden_size,) or x.device != device:
        raise NVFP4Error(
            f"The experts' input is {describe(x)} on {x.device}; expected bfloat16, float16 or "
            f"float32 [tokens, {hidden_size}] on {device}."
        )
    if (
        (ids.dtype, weights.dtype) != (torch.int32, torch.float32)
        or ids.shape[:-1] != x.shape[:1]
        or weights.shape != ids.shape
        or not ids.device == weights.device == device
    ):
        raise NVFP4Error(
            f"The expert ids are {describe(ids)} on {ids.device} and their weights "
            f"{describe(weights)} on {weights.device}; expected int32 and float32 "
            f"[{x.shape[0]}, top] on {device}."
        )
    up_rows = experts.activation.parts * experts.intermediate_size
    for name, tensor, rows in (
        ("up_scale_2", experts.up.weight_scale_2, up_rows),
        ("up_bias", experts.up_bias, up_rows),
        ("down_bias", experts.down_bias, hidden_size),
    ):
        if tensor is not None and (tensor.shape != (count, rows) or tensor.device != device):
            raise NVFP4Error(
                f"The experts' {name} is {describe(tensor)} on {tensor.device}; "
                f"expected [{count}, {rows}] on {device}."
            )


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    backend: str,
    batch_invariant: bool,
    activations: str,
    adapter: Adapter | None = None,
) -> Tensor:
    _check_inputs(x, ids, weights, experts)
    if ids.numel() == 0:
        return x.new_zeros(x.shape)
    return BACKENDS[backend].experts(
        x, ids, weights, experts, batch_invariant, activations, adapter
    )


def _experts(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    *flat, backend, batch_invariant, activations = rest
    return _run(x, ids, weights, _unflatten(flat), backend, batch_invariant, activations)


def _experts_fake(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    _check_inputs(x, ids, weights, _unflatten(list(rest[:-3])))
    return x.new_empty(x.shape)


def _gradients(
    grad_y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *flat, backend, _, _ = rest
    return expert_gradients(grad_y, x, ids, weights, _unflatten(flat), BACKENDS[backend])


def _gradients_fake(
    grad_y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """Gradients for x and the routing weights. The experts, with their biases, are frozen."""
    grad_x, grad_weights = _backward_op(grad_y, *ctx.saved_tensors, *ctx.settings)
    return grad_x, None, grad_weights, *(None for _ in ctx.needs_input_grad[3:])


def _no_second_derivative(*_: Any) -> None:
    raise NVFP4Error("NVFP4Experts has no second derivative.")


_library.impl("experts", _experts, "CompositeExplicitAutograd")
_library.impl("experts_backward", _gradients, "CompositeExplicitAutograd")
torch.library.register_fake(_op, _experts_fake, lib=_library)
torch.library.register_fake(_backward_op, _gradients_fake, lib=_library)
torch.library.register_autograd(_op, _backward, setup_context=_save_for_backward, lib=_library)
torch.library.register_autograd(_backward_op, _no_second_derivative, lib=_library)
