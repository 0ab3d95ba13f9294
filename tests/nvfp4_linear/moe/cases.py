"""Random experts, and an oracle that goes token by token in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.moe import Activation, Experts, stack
from nvfp4_linear.quantize import quantize
from nvfp4_linear.weight import NVFP4Weight

ACTIVATIONS = [
    Activation(),
    Activation("silu", True, 0.5, 0.75, 1.702, 1.0),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("relu2"),
    Activation("situ", True, 0.5, 0.75),
    Activation("situ", True, 0.5),
    Activation("silu", gated=False),
    Activation("relu2", gated=False),
]


def activate_by_hand(activation: Activation, projected: Tensor) -> Tensor:
    kind, gated, gate_limit, up_limit, alpha, offset = activation.fields
    gate, up = projected.chunk(2, dim=-1) if gated else (projected, projected)
    if kind == "situ":
        first = gate_limit * (gate / gate_limit).tanh() / (1 + (-alpha * gate).exp())
        up = up if up_limit == math.inf else up_limit * (up / up_limit).tanh()
    else:
        g, up = gate.clamp(max=gate_limit), up.clamp(-up_limit, up_limit)
        first = {
            "silu": g / (1 + (-alpha * g).exp()),
            "gelu": g * (1 + (g / math.sqrt(2)).erf()) / 2,
            "gelu_tanh": g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2,
            "relu2": g.clamp(min=0) ** 2,
        }[kind]
    return first * (up + offset) if gated else first


class Case(NamedTuple):
    up: list[NVFP4Weight]
    up_bias: Tensor | None
    down: list[NVFP4Weight]
    down_bias: Tensor | None
    activation: Activation

    @classmethod
    def random(
        cls, count: int, hidden: int, inner: int, activation: Activation, bias: bool = False
    ) -> "Case":
        def projection(rows: int, columns: int) -> tuple[list[NVFP4Weight], Tensor | None]:
            sizes = (torch.rand(count) + 0.5) / columns**0.5
            matrices = [quantize(size * torch.randn(rows, columns), "rtn") for size in sizes]
            return matrices, torch.randn(count, rows) / 4 if bias else None

        up, down = projection(activation.parts * inner, hidden), projection(hidden, inner)
        return cls(*up, *down, activation)

    def held(self, backend: str = "reference", device: str = "cpu", activations="auto") -> Experts:
        def hold(matrices: list[NVFP4Weight], bias: Tensor | None, gated: bool) -> tuple:
            stacked = stack(
                BACKENDS[backend],
                len(matrices),
                lambda i: matrices[i].to(device),
                activations,
                gated,
            )
            return stacked, None if bias is None else bias.to(device)

        up = hold(self.up, self.up_bias, self.activation.gated)
        down = hold(self.down, self.down_bias, False)
        return Experts(*up, *down, self.down[0].in_features, self.activation)

    def expected(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        x, weights = x.cpu().double(), weights.cpu().double()
        y = torch.zeros_like(x)
        for token, chosen in enumerate(ids.tolist()):
            for slot, expert in enumerate(chosen):
                if 0 <= expert < len(self.up):
                    y[token] += weights[token, slot] * self._output(expert, x[token])
        return y

    def _output(self, expert: int, token: Tensor) -> Tensor:
        projected = self.up[expert].dequantize().double() @ token
        projected = projected if self.up_bias is None else projected + self.up_bias[expert]
        hidden = activate_by_hand(self.activation, projected)
        output = self.down[expert].dequantize().double() @ hidden
        return output if self.down_bias is None else output + self.down_bias[expert]


def random_routing(tokens: int, top: int, count: int) -> tuple[Tensor, Tensor]:
    """Ids from -1 to `count`, so that some are absent, and a token may repeat one."""
    return torch.randint(-1, count + 1, (tokens, top), dtype=torch.int32), torch.rand(tokens, top)
