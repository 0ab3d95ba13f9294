"""Find which `Activation` a transformers module of experts computes.

Models say it only in code, so each candidate is run beside that code, and one must agree.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.moe.activation import KINDS, Activation, silu_reaches

_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
_SOFT_LIMITS = "beta", "linear_beta"


def activation_of(experts: Any) -> Activation | None:
    """None if the module computes something that `Activation` cannot describe."""
    sizes = torch.logspace(-2, 4, 73, dtype=torch.float32, device="cpu")  # past any limit
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).chunk(2, dim=1)
    is_gated = getattr(experts, "has_gate", True)
    probe = torch.cat([gate, up], dim=1) if is_gated else gate  # the same if they alternate
    expected = _run(experts, probe, is_gated)
    scale = 1 + up.abs() if is_gated else 1
    for candidate in _candidates(experts, is_gated):
        error = (candidate.apply(probe) - expected).abs()
        if (error <= 1e-5 * (expected.abs() + scale)).all():
            return candidate
    return None


def alternates(experts: Any) -> bool:
    """Whether the rows of a gated module go gate, up, gate, up, and not gates and then ups."""
    if not hasattr(experts, "_apply_gate"):
        return False
    probe = torch.tensor([[1.0, 2.0, 1.0, 2.0]], dtype=torch.float32, device="cpu")
    first, second = experts._apply_gate(probe).flatten().tolist()
    return first == second


def _run(experts: Any, probe: Tensor, is_gated: bool) -> Tensor:
    if not is_gated:
        return experts.act_fn(probe.clone())
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(probe.clone())
    return experts.act_fn(probe[:, :1].clone()) * probe[:, 1:]


def _candidates(experts: Any, is_gated: bool) -> Iterator[Activation]:
    yield from (Activation(kind, is_gated) for kind in KINDS)
    limits, alphas = _numbers(experts, _LIMITS), [1.0, *_numbers(experts, _ALPHAS)]
    for limit, alpha, offset in itertools.product(limits, alphas, (0.0, 1.0)):
        yield Activation("silu", is_gated, limit, limit, alpha, offset)
    for limit in limits:
        yield Activation("silu", is_gated, silu_reaches(limit), limit)
    soft = [*_numbers(getattr(experts, "act_fn", None), _SOFT_LIMITS), math.inf]
    for gate_limit, up_limit in itertools.product(soft, soft):
        yield Activation("situ", is_gated, gate_limit, up_limit)


def _numbers(owner: object, names: tuple[str, ...]) -> list[float]:
    values = (getattr(owner, name, None) for name in names)
    return [float(v) for v in values if isinstance(v, int | float) and 0 < v < math.inf]
