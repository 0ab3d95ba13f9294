"""The torch custom ops. Compilers see one opaque call, so choices by token count are made inside.

    torch.ops.nvfp4_tl.linear(x, *prepared, bias, out_features, backend, batch_invariant=False,
                              activations="auto", upcoming=None)
    torch.ops.nvfp4_tl.dequantize(*prepared, out_features, in_features, backend)

`prepared` is the three tensors that the named backend's `prepare` gave. `upcoming` is a hint: the
prepared `weight` that will be read next.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.fusion import Fusion

INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Registered by hand, because torch.library.custom_op's wrappers cost more than a small kernel.
_library = torch.library.Library("nvfp4_tl", "DEF")
_PREPARED = "Tensor weight, Tensor weight_scale, Tensor weight_scale_2"
_library.define(
    f"linear(Tensor x, {_PREPARED}, Tensor? bias, int out_features, str backend, "
    'bool batch_invariant=False, str activations="auto", Tensor? upcoming=None) -> Tensor'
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
    is_watched = (
        torch.compiler.is_compiling()
        or not (type(x) is type(weight) is Tensor)
        or x.is_meta
        or (torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)))
        or torch.overrides.has_torch_function_unary(x)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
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
    upcoming: Tensor | None = None,
) -> Tensor:
    check_inputs(x, weight, bias, out_features)
    if x.numel() == 0 or out_features == 0:
        y = x.new_zeros(*x.shape[:-1], out_features)
        return y if bias is None else y.add_(bias)
    prepared = Prepared(weight, weight_scale, weight_scale_2)
    multiply = BACKENDS[backend].linear
    if upcoming is not None and x.ndim == 2:
        settings = batch_invariant, activations, Fusion(upcoming=upcoming)
        return BACKENDS[backend].fused_linear(x, prepared, bias, out_features, *settings).y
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
    upcoming: Tensor | None = None,
) -> Tensor:
    check_inputs(x, weight, bias, out_features)
    return x.new_empty(*x.shape[:-1], out_features)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *prepared, _, out_features, backend, _, _, _ = inputs
    ctx.save_for_backward(*prepared)
    ctx.matrix = out_features, x.shape[-1], backend


def _linear_backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """Gradients for the input and the bias. The weights are frozen, and rounding is ignored."""
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = grad_y @ dequantize(*ctx.saved_tensors, *ctx.matrix).to(grad_y.dtype)
    if ctx.needs_input_grad[4]:
        grad_bias = grad_y.unsqueeze(0).flatten(0, -2).sum(dim=0, dtype=torch.float32)
    return grad_x, None, None, None, grad_bias, None, None, None, None, None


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
torch.library.register_autograd(
    linear, _linear_backward, setup_context=_save_for_backward, lib=_library
)
