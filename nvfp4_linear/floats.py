"""The float layers that NVFP4Linear stands in for, and what keeps one from being replaced."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# transformers' own ways to write x W^T + bias. The first, GPT-2's, holds W transposed.
_TWINS = {
    ("transformers.pytorch_utils", "Conv1D"),
    ("transformers.models.falcon.modeling_falcon", "FalconLinear"),
}
MODULE_STATE = frozenset(vars(nn.Module()))
_SIZES = frozenset({"in_features", "out_features"})
_HOOKS = [name for name in MODULE_STATE if name.endswith("_hooks")]
# What a subclass may define, and lose nothing by being replaced.
_INESSENTIAL = frozenset({"reset_parameters", "extra_repr", "_abc_impl"})


def is_linear(module: nn.Module) -> bool:
    return _linear_class(module) is not None


def matrix_of(linear: nn.Module) -> Tensor:
    """A view of the weight as [out, in]."""
    weight = linear.weight
    assert isinstance(weight, Tensor)
    return weight if isinstance(linear, nn.Linear) else weight.T


def difference(module: nn.Module) -> str | None:
    """Why a call of `module` may do more than give x W^T + bias, if it may."""
    kind, base = type(module), _linear_class(module)
    if base is None:
        return f"{kind.__name__} is neither an nn.Linear nor transformers' Conv1D"
    if any(getattr(kind, m) is not getattr(base, m) for m in ("forward", "__call__", "_call_impl")):
        return f"{kind.__name__} has a forward of its own"
    if isinstance(module.weight, nn.UninitializedParameter):
        return "it is lazy, and has not run yet"
    if type(module.weight) not in (nn.Parameter, Tensor) or module.weight.layout != torch.strided:
        return f"its weight is no plain, dense tensor but a {type(module.weight).__name__}"
    return attachment(module)


def attachment(module: nn.Module) -> str | None:
    """What has been attached to this one module that a replacement would not run."""
    if "forward" in vars(module) and module.forward != type(module).forward.__get__(module):
        return f"this {type(module).__name__} was given a forward of its own"
    # A parametrization has a hook to load its own older keys.
    passed = "_load_state_dict_pre_hooks" if parametrize.is_parametrized(module) else None
    if any(getattr(module, hooks) for hooks in _HOOKS if hooks != passed):
        return "hooks are attached"
    return None


def loss_in_swap(linear: nn.Module) -> str | None:
    """What the model that holds `linear` would lose with it, beyond any `difference`."""
    if parametrize.is_parametrized(linear) or "weight" not in linear._parameters:
        return "the weight or bias is computed from other parameters"
    bias, shape = cast(Tensor | None, linear.bias), matrix_of(linear).shape[:1]
    if bias is not None and not (isinstance(bias, nn.Parameter) and bias.shape == shape):
        return "the bias is not a parameter with one value for each output"
    classes = type(linear).__mro__
    for kind in classes[: classes.index(_linear_class(linear) or type(linear))]:
        if own := [n for n in vars(kind) if not n.startswith("__") and n not in _INESSENTIAL]:
            return f"{kind.__name__} has a {own[0]} of its own"
    return None


def extras(linear: nn.Module) -> list[str]:
    """The attributes, parameters, buffers and modules that a linear has gained."""
    names = *vars(linear), *linear._parameters, *linear._buffers, *linear._modules
    usual = MODULE_STATE | _SIZES | {"weight", "bias", "parametrizations"}
    return [name for name in names if name not in usual | {"forward", "_compiled_call_impl"}]


def carry_over(linear: nn.Module, layer: nn.Module) -> None:
    """Give `layer` the mode and the `extras` of `linear`. They are shared, not copied."""
    layer.train(linear.training)
    for name in extras(linear):
        if name in linear._buffers:
            is_persistent = name not in linear._non_persistent_buffers_set
            layer.register_buffer(name, linear._buffers[name], is_persistent)
        elif name in vars(linear):
            vars(layer)[name] = vars(linear)[name]
        else:
            setattr(layer, name, getattr(linear, name))


def _linear_class(module: nn.Module) -> type | None:
    bases = type(module).__mro__
    return next((c for c in bases if c is nn.Linear or (c.__module__, c.__name__) in _TWINS), None)
