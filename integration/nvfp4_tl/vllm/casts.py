"""Keep a model's loading code from taking packed codes or FP8 weights for plain floats.

vLLM builds some layers, such as routers, without asking for a method, and names alone do not tell
which tensors a model will use. So the tensors themselves refuse.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.errors import NVFP4Error

_SCALING = frozenset({"mul", "mul_", "div", "div_"})  # a model that does this is dequantizing


class _Uncastable(Tensor):
    """A quantized tensor, or any view or conversion of one."""

    source: str

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for arg in args for each in _as_list(arg) if isinstance(each, cls)]
        source = tensors[0].source if tensors else "A tensor"
        is_copy = function.__name__ in ("copy_", "__setitem__") and isinstance(args[-1], Tensor)
        if is_copy and not isinstance(args[0], cls) and Spec.of(args[0]).is_wide_float:
            raise NVFP4Error(
                f"{source} is quantized, but vLLM runs that layer in floats only. Quantize the "
                "model again leaving it alone, or use `weight_tools convert --format bf16`."
            )
        result = super().__torch_function__(function, types, args, kwargs)
        if function.__name__ in _SCALING:
            return result.as_subclass(Tensor)
        for tensor in _as_list(result):
            if isinstance(tensor, cls):
                tensor.source = source
        return result


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def uncastable(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, which, if it is quantized, cannot be copied into floats without being scaled."""
    if not Spec.of(tensor).is_narrow or tensor.dtype == torch.float8_e8m0fnu:  # the last is a scale
        return tensor
    guarded = tensor.as_subclass(_Uncastable)
    guarded.source = f"{name} ({Spec.of(tensor)})"
    return guarded
