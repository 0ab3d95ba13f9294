"""An output head's second pass: the best of a token's rough logits are scored again, exactly.

Every logit that is larger than a token's `SHORTLIST`th largest becomes x . weight[row] + bias. A
backend may do that for more of them. The others keep their rough values.
"""

import torch
from torch import Tensor

SHORTLIST = 256


def rescore(logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """In place, in plain PyTorch."""
    best = logits.topk(min(SHORTLIST, logits.shape[1]), sorted=False).indices
    with torch.autocast(x.device.type, enabled=False):
        for scores, rows, token in zip(logits, best, x, strict=True):
            exact = weight[rows].float() @ token.float()
            scores[rows] = (exact if bias is None else exact + bias[rows]).to(scores.dtype)
