"""KL divergence, top-1 agreement and perplexity, from two models' predictions."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    kl: float  # KL(original || quantized), in nats a token
    kl_error: float | None  # its standard error over the windows; None for a single window
    top1_agreement: float
    perplexity: float

    @classmethod
    def of(cls, windows: Tensor) -> Self:
        """From the rows that `compare` gave."""
        kl, agreement, surprise = windows.double().mean(dim=0)
        error = float(windows[:, 0].std()) / len(windows) ** 0.5 if len(windows) > 1 else None
        return cls(float(kl), error, float(agreement), float(surprise.exp()))


def predictions(logits: Tensor) -> Tensor:
    """Log-probabilities at each position that has a next token."""
    return logits[:, :-1].log_softmax(dim=-1)


def surprise(predicted: Tensor, tokens: Tensor) -> Tensor:
    """Each window's mean negative log-probability."""
    following = tokens[:, 1:, None].to(predicted.device)
    return -predicted.gather(-1, following).mean(dim=(1, 2))


def compare(original: Tensor, quantized: Tensor, tokens: Tensor) -> Tensor:
    """A row for each window: its mean KL, agreement and surprise."""
    probabilities = original.exp()
    terms = (original - quantized).mul_(probabilities).masked_fill_(probabilities == 0, 0)
    agrees = original.argmax(dim=-1) == quantized.argmax(dim=-1)
    means = terms.sum(dim=-1).mean(dim=1), agrees.float().mean(dim=1), surprise(quantized, tokens)
    return torch.stack(means, dim=1).cpu()
