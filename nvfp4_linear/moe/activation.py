"""What lies between an expert's two projections."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nvfp4_linear.errors import NVFP4Error

KINDS = ("silu", "gelu", "gelu_tanh", "relu2", "situ")


@dataclass(frozen=True)
class Activation:
    """f(min(gate, gate_limit)) * (clamp(up, -up_limit, up_limit) + offset), with f by `kind`:

        silu        g * sigmoid(alpha * g)
        gelu        g * (1 + erf(g / sqrt(2))) / 2
        gelu_tanh   g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 g^3))) / 2
        relu2       max(g, 0)^2

    "situ" has soft limits, soft(v, limit) = limit * tanh(v / limit), which is v at infinity:

        soft(gate, gate_limit) * sigmoid(alpha * gate) * (soft(up, up_limit) + offset)

    A gated expert's first matrix is its gate rows, then its up rows. An ungated one has only the
    first factor.
    """

    kind: str = "silu"
    gated: bool = True
    gate_limit: float = math.inf
    up_limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise NVFP4Error(
                f"The experts' activation is {self.kind!r}; choose from {', '.join(KINDS)}."
            )
        if not (self.gate_limit > 0 and self.up_limit > 0):
            raise NVFP4Error(
                f"The experts' limits are {self.gate_limit} and {self.up_limit}; "
                "give positive ones, or math.inf for none."
            )

    @property
    def fields(self) -> tuple[str, bool, float, float, float, float]:
        """The constructor's arguments, as the custom op takes them."""
        return self.kind, self.gated, self.gate_limit, self.up_limit, self.alpha, self.offset

    @property
    def parts(self) -> int:
        """How many outputs of the first projection make one input of the second."""
        return 2 if self.gated else 1

    def apply(self, hidden: Tensor) -> Tensor:
        """[..., parts * I] to [..., I], worked out in float32 and rounded once."""
        gate, *up = hidden.float().chunk(self.parts, dim=-1)
        result = self._of_gate(gate)
        if self.gated:
            result = result * (self._limited(up[0], self.up_limit) + self.offset)
        return result.to(hidden.dtype)

    def _of_gate(self, gate: Tensor) -> Tensor:
        if self.kind == "situ":
            return self._limited(gate, self.gate_limit) * torch.sigmoid(self.alpha * gate)
        gate = gate.clamp(max=self.gate_limit)
        if self.kind == "silu":
            return gate * torch.sigmoid(self.alpha * gate)
        if self.kind == "relu2":
            return gate.relu().square()
        return functional.gelu(gate, approximate="tanh" if self.kind == "gelu_tanh" else "none")

    def _limited(self, values: Tensor, limit: float) -> Tensor:
        if limit == math.inf:
            return values
        if self.kind == "situ":
            return limit * torch.tanh(values / limit)
        return values.clamp(-limit, limit)


def silu_reaches(value: float) -> float:
    """The g at which silu(g) is `value` > 0, so that min(silu(g), value) is a `gate_limit`."""
    low, high = value, value + 1  # g - silu(g) never passes 0.28
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if middle / (1 + math.exp(-middle)) < value else (low, middle)
    return high
