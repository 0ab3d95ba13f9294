"""The torch custom ops. Compilers see one opaque call, so choices by token count are made inside.

    torch.ops.nvfp4_tl.linear(x, *prepared, bias, out_features, backend, batch_invariant=False,
                              activations="auto")
    torch.ops.nvfp4_tl.dequantize(*prepared, out_features, in_features, backend)

`prepared` is the three tensors that the named backend's `prepare` gave.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary

from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.errors import NVFP4Error

INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Registered by hand, because torch.library.custom_op's wrappers cost more than a small kernel.
_library = torch.library.Library("nvfp4_tl", "DEF")
_PREPARED = "Tensor weight, Tensor weight_scale, Tensor weight_scale_2"
_library.define(
    f"linear(Tensor x, {_PREPARED}, Tensor? bias, int out_features, str backend, "
    'bool batch_invariant=False, str activations="auto") -> Tensor'
)
_library.define(
    f"dequantize({_PREPARED}, int out_features, int in_features, str backend) -> Tensor"
)
linear = torch.ops.nvfp4_tl.linear.default
dequantize = torch.ops.nvfp4_tl.dequantize.default


def choose_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Callable[..., Tensor]:
    """`linear`, or the function behind it when no compiler, tracer or autograd needs to see it.

    The dispatcher's round trip through C++ takes longer than a small kernel runs.
    """
    if torch.compiler.is_compiling():  # the op is traced later, when the dual level is forgotten
        return linear if forward_ad._current_level < 0 else _with_any_derivative
    is_watched = (
        not (type(x) is type(weight) is Tensor)
        or x.is_meta
        or (torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)))
        or has_torch_function_unary(x)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )
    return linear if is_watched else _linear


def check_inputs(x: Tensor, weight: Tensor, bias: Tensor | None, out_features: int) -> None:
    if x.dtype not in INPUT_DTYPES:
        raise NVFP4Error(f"The input is {x.dtype}; convert it to bfloat16, float16 or float32.")
    if x.device != weight.device:
        raise NVFP4Error(
            f"The input is on {x.device} and the weight on {weight.device}; move one with .to()."
        )
    if bias is not None and (bias.shape != (out_features,) or bias.device != x.device):
        raise NVFP4Error(
            f"The bias is {list(bias.shape)} on {bias.device}; "
            f"expected [{out_features}] on {x.device}."
        )


def _linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_scale_2: Tensor,
    bias: Tensor | None,
    out_features: int,
    backend: str,
    batch_invariant: bool = False,
    activations: str = "auto",
) -> Tensor:
    check_inputs(x, weight, bias, out_features)
    if x.numel() == 0 or out_features == 0:
        y = x.new_zeros(*x.shape[:-1], out_features)
        return y if bias is None else y.add_(bias)
    prepared = Prepared(weight, weight_scale, weight_scale_2)
    multiply = BACKENDS[backend].linear
    if x.ndim == 2:
        return multiply(x, prepared, bias, out_features, batch_invariant, activations)
    rows = x.reshape(-1, x.shape[-1])
    y = multiply(rows, prepared, bias, out_features, batch_invariant, activations)
    return y.view(*x.shape[:-1], out_features)


def _linear_fake(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_scale_2: Tensor,
    bias: Tensor | None,
    out_features: int,
    backend: str,
    batch_invariant: bool = False,
    activations: str = "auto",
) -> Tensor:
    check_inputs(x, weight, bias, out_features)
    return x.new_empty(*x.shape[:-1], out_features)


def _linear_autograd(keys: torch.DispatchKeySet, *arguments: Any) -> Tensor:
    """Derivatives for the input and the bias. The weights are frozen, and rounding is ignored.

    torch.library.register_autograd would drop tangents in silence, and refuse torch.func.
    """
    keys = keys & torch._C._after_autograd_keyset
    x, bias = arguments[0], arguments[4]
    needs_grad = torch.is_grad_enabled() and torch._C._any_requires_grad(x, bias)
    is_transformed = torch._C._are_functorch_transforms_active()
    may_be_dual = is_transformed or forward_ad._current_level >= 0
    if (needs_grad and is_transformed) or (may_be_dual and any(map(_has_tangent, (x, bias)))):
        return _with_any_derivative(*arguments)
    if needs_grad:
        return _WithGradient.apply(keys, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return linear.redispatch(keys, *arguments)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value, level=0).tangent is not None


def _with_any_derivative(x: Tensor, *arguments: Any) -> Tensor:
    """The kernel's result, plus zeros that PyTorch can differentiate in every mode and order."""
    prepared, (bias, out_features, backend, *settings) = arguments[:3], arguments[3:]
    fixed_bias = None if bias is None else bias.detach()
    y = linear(x.detach(), *prepared, fixed_bias, out_features, backend, *settings)
    matrix = dequantize(*prepared, out_features, x.shape[-1], backend).to(x.dtype)
    zeros = (x - x.detach()) @ matrix.T
    return y + (zeros if bias is None else zeros + (bias - fixed_bias)).to(y.dtype)


class _WithGradient(torch.autograd.Function):
    """Keeps only the packed weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, keys: torch.DispatchKeySet, x: Tensor, *arguments: Any) -> Tensor:
        out_features, backend = arguments[4:6]
        ctx.save_for_backward(*arguments[:3])
        ctx.matrix = out_features, x.shape[-1], backend
        # An output that autograd knew to be a view could not be changed in place.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return linear.redispatch(keys, x, *arguments)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[1]:
            grads[1] = grad_y @ dequantize(*ctx.saved_tensors, *ctx.matrix).to(grad_y.dtype)
        if ctx.needs_input_grad[5]:
            grads[5] = grad_y.unsqueeze(0).sum(tuple(range(grad_y.ndim)), dtype=torch.float32)
        return tuple(grads)


def _linear_vmap(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    """A batch of inputs is more tokens. A batch of layers, as in an ensemble, is a loop."""
    if all(axis is None for axis in axes[1:]):
        return linear(arguments[0].movedim(axes[0], 0), *arguments[1:]), 0
    pairs = list(zip(arguments, axes, strict=True))
    calls = (
        [value if axis is None else value.select(axis, at).contiguous() for value, axis in pairs]
        for at in range(info.batch_size)
    )
    return torch.stack([linear(*call) for call in calls]), 0


def _dequantize(
    weight: Tensor,
    weight_scale: Tensor,
    weight_scale_2: Tensor,
    out_features: int,
    in_features: int,
    backend: str,
) -> Tensor:
    prepared = Prepared(weight, weight_scale, weight_scale_2)
    return BACKENDS[backend].restore(prepared, out_features, in_features).dequantize()


def _dequantize_fake(
    weight: Tensor,
    weight_scale: Tensor,
    weight_scale_2: Tensor,
    out_features: int,
    in_features: int,
    backend: str,
) -> Tensor:
    return weight.new_empty(out_features, in_features, dtype=torch.float32)


_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake(linear, _linear_fake, lib=_library)
torch.library.register_fake(dequantize, _dequantize_fake, lib=_library)
_library.impl("linear", _linear_autograd, "Autograd", with_keyset=True)
torch.library.register_vmap(linear, _linear_vmap, lib=_library)
