"""What calibration learns about one input of a model, and what follows for the layers that read it.

The inputs x come from a model whose earlier layers are already quantized, so its results have
drifted from the original's. Whatever part of that drift is linear in x, a layer can take back.
"""

import torch
from torch import Tensor

from nvfp4_linear.format import BLOCK

# A Hessian from few tokens claims that errors in all unseen directions are free. So each of its K
# columns is given this many imagined tokens that excite it alone, as much as an average token does.
PRIOR_TOKENS = 1.0
RIDGE = 0.01  # of the mean eigenvalue: keeps a correction small along inputs that hardly occur


class Moments:
    def __init__(self, columns: int, device: torch.device | str) -> None:
        self.tokens = 0
        self._gram = torch.zeros(columns, columns, dtype=torch.float32, device=device)
        self._batches = 0
        self._halves: list[Tensor] = []  # drift^T x, summed over alternate batches

    def add(self, x: Tensor, drift: Tensor | None = None) -> None:
        """Count a batch x [tokens, K]. `drift` [tokens, D] is the original's values minus ours."""
        self.tokens += len(x)
        self._gram.addmm_(x.T, x)
        if drift is None:
            return
        if len(self._halves) < 2:
            with torch.autocast(x.device.type, enabled=False):
                self._halves.append(drift.T @ x)
        else:
            self._halves[self._batches % 2].addmm_(drift.T, x)
        self._batches += 1

    @property
    def is_finite(self) -> bool:
        return all(bool(sums.isfinite().all()) for sums in (self._gram, *self._halves))

    def hessian(self) -> Tensor:
        """The sum of x x^T, drawn towards its diagonal as far as tokens are scarce.

        With very few, as for an expert that is rarely chosen, the columns also count more alike.
        """
        energy, tokens = self._gram.diagonal(), max(self.tokens, 1)
        typical = energy + energy.mean() * (BLOCK / tokens)
        hessian = self._gram.clone()
        hessian.diagonal().add_(typical, alpha=PRIOR_TOKENS * len(energy) / tokens)
        return hessian

    def correction(self, reader: Tensor | None = None) -> Tensor | float:
        """The matrix A for which A x best predicts the drift, or `reader` [N, D] times the drift.

        Plain least squares would also fit the text's accidents. So along each eigenvector of the
        inputs, the fit is kept only as far as the two halves of the text agree on it.
        """
        if len(self._halves) < 2 or not self._gram.any():
            return 0.0
        energy, directions = torch.linalg.eigh(self._gram)
        first, second = (
            (half if reader is None else reader @ half) @ directions for half in self._halves
        )
        fit = first + second
        noise = (first - second).square().sum(dim=0) / fit.square().sum(dim=0)
        trust = (1 - noise).nan_to_num_(0).clamp_(min=0)
        return (fit * (trust / (energy.clamp(min=0) + RIDGE * energy.mean()))) @ directions.T
