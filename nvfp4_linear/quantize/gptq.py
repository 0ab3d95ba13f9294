"""Error-correcting rounding (GPTQ, Frantar et al. 2022), with a search of each block's scale.

A layer's output error is (W - Q) H (W - Q)^T, where H sums x x^T over its inputs. With H = R R^T
and R upper triangular, that is a sum over the columns j of

    R[j, j]^2 (W[j] + sum over i < j of (W[i] - Q[i]) R[i, j] / R[j, j]  -  Q[j])^2

So each column is rounded towards a target that takes up the errors of those before it. Columns
with the largest inputs go first, while most others are still free to make up for them. A block's
scale is chosen by rounding the block in this way under every candidate, and keeping the best.

Matrices are held transposed here, as [K, N], so that a column is contiguous.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import (
    BLOCK,
    MAX_SCALE_BYTE,
    decode_e4m3,
    encode_e2m1,
    pack_codes,
    padded_columns,
    round_to_e2m1,
)
from nvfp4_linear.quantize.scales import SEARCH_OFFSETS, plain_scales
from nvfp4_linear.weight import NVFP4Weight

# Added to H's diagonal, as shares of its mean. The first that makes it positive definite is used.
DAMPINGS = (0.01, 0.1, 1.0)


@torch.no_grad()
def quantize_gptq(matrix: Tensor, hessian: Tensor, global_scale: Tensor) -> NVFP4Weight:
    """Round `matrix` [N, K] for inputs whose sum of x x^T is `hessian` [K, K].

    It may be singular. `global_scale` is a scalar, or has a value for each row.
    """
    columns = matrix.shape[1]
    missing = padded_columns(columns) - columns
    hessian = pad(_normalised(hessian), (0, missing, 0, missing))
    order = _rounding_order(hessian.diagonal())
    weights = pad(matrix.float() / global_scale.reshape(-1, 1), (0, missing)).T[order]
    rounded, scales = _round_in_order(weights, _damped_root(hessian[order][:, order]))

    steps = decode_e4m3(scales).repeat_interleave(BLOCK, dim=0)
    codes = encode_e2m1(rounded / steps)[order.argsort()].T
    scales = scales[order[::BLOCK].argsort()].T
    scales = scales * codes.unflatten(1, (-1, BLOCK)).bool().any(dim=2)  # zeros stay all zeros
    return NVFP4Weight(pack_codes(codes).contiguous(), scales.contiguous(), global_scale, columns)


def _normalised(hessian: Tensor) -> Tensor:
    """With a mean of 1 on the diagonal, unless it is all zeros."""
    return hessian.float() / hessian.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)


def _rounding_order(energy: Tensor) -> Tensor:
    """Whole blocks, and the columns within each, from the largest inputs to the smallest."""
    energy, within = energy.view(-1, BLOCK).sort(dim=1, descending=True, stable=True)
    blocks = energy.sum(dim=1).argsort(descending=True, stable=True)
    return (blocks.unsqueeze(1) * BLOCK + within[blocks]).flatten()


def _damped_root(hessian: Tensor) -> Tensor:
    """R in H = R R^T, which is Cholesky's factor with the columns taken in reverse."""
    for damping in DAMPINGS:
        damped = hessian.flip(0, 1)
        damped.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed and lower.isfinite().all():
            return lower.flip(0, 1)
    raise NVFP4Error(
        "The Hessian is not finite, or has large negative eigenvalues; expected a sum of x x^T "
        "over finite inputs. Check the inputs that it was gathered from."
    )


def _round_in_order(weights: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded values [K, N], and their scale bytes [K/16, N]."""
    errors, rounded, scales = torch.empty_like(weights), torch.empty_like(weights), []
    for start in range(0, len(weights), BLOCK):
        block = slice(start, start + BLOCK)
        inherited = root[:start, block].T @ errors[:start]
        shift = torch.linalg.solve_triangular(root[block, block].T, inherited, upper=False)
        rounded[block], block_scales = _round_block(weights[block] + shift, root[block, block])
        errors[block] = weights[block] - rounded[block]
        scales.append(block_scales)
    return rounded, torch.stack(scales)


def _round_block(ideal: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
    """The values [16, N] near `ideal`, and their scale bytes [N]."""
    offsets = torch.tensor(SEARCH_OFFSETS, device=ideal.device).unsqueeze(1)
    candidates = (plain_scales(ideal.abs().T) + offsets).clamp_(1, MAX_SCALE_BYTE).to(torch.uint8)
    steps = decode_e4m3(candidates)
    feedback = root / root.diagonal()
    values, errors = ideal.new_empty(2, BLOCK, *steps.shape)
    for column in range(BLOCK):
        inherited = feedback[:column, column] @ errors[:column].flatten(1)
        target = inherited.view_as(steps).add_(ideal[column]).div_(steps)
        torch.mul(round_to_e2m1(target.abs()).copysign_(target), steps, out=values[column])
        torch.sub(ideal[column], values[column], out=errors[column])
    losses = (root.T @ errors.flatten(1)).square_().sum(dim=0).view_as(steps)
    best = losses.argmin(dim=0)
    rows = torch.arange(len(best), device=best.device)
    return values[:, best, rows], candidates[best, rows]
