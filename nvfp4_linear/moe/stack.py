"""A projection's experts, held as one `Prepared`.

`weight` and `weight_scale` are each expert's, in the backend's layout, along a new first axis.
`weight_scale_2` is float32 [experts, N]: each row's global scale, so gate and up keep their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.moe.activation import Activation
from nvfp4_linear.weight import NVFP4Weight, Prepared

if TYPE_CHECKING:
    from nvfp4_linear.backends import Backend


class Experts(NamedTuple):
    """A layer's E experts, each down(activation(up(x))), from H to I to H columns."""

    up: Prepared  # stacked [parts * I, H] matrices
    up_bias: Tensor | None  # [E, parts * I]
    down: Prepared  # stacked [H, I] matrices
    down_bias: Tensor | None  # [E, H]
    intermediate_size: int
    activation: Activation


class Adapter(NamedTuple):
    """What LoRA or the like adds in one call. ids[m, t] is route m * top + t."""

    up: Tensor  # [routes, parts * I], added to each route's first projection
    down: Callable[[Tensor], Tensor]  # from the activations, [routes, I], to what is added to y


def stack(
    backend: "Backend",
    count: int,
    matrix_of: Callable[[int], NVFP4Weight],
    activations: str = "auto",
    gated: bool = False,
) -> Prepared:
    """Hold `matrix_of(0)` to `matrix_of(count - 1)`. Each is asked for once, and then let go."""
    if count < 1:
        raise NVFP4Error(f"The layer has {count} experts; expected at least one.")
    for index in range(count):
        matrix = matrix_of(index)
        shape = [matrix.out_features, matrix.in_features]
        by_row = matrix.global_scale.expand(matrix.out_features).contiguous()
        prepared = backend.prepare_for(replace(matrix, global_scale=by_row), activations, gated)
        if index == 0:
            first_shape = shape
            stacked = Prepared(*(tensor.new_empty(count, *tensor.shape) for tensor in prepared))
        elif shape != first_shape:
            raise NVFP4Error(
                f"Expert {index} has a {shape} matrix where expert 0 has {first_shape}; "
                "the experts of a layer must be alike."
            )
        for whole, part in zip(stacked, prepared, strict=True):
            whole[index] = part
    return stacked


def select(stacked: Prepared, index: int) -> Prepared:
    """A view of one expert, which `Backend.linear` takes."""
    return Prepared(*(tensor[index] for tensor in stacked))


def unstack(backend: "Backend", stacked: Prepared, index: int, in_features: int) -> NVFP4Weight:
    """One expert's matrix, bit for bit, with a global scale for each row."""
    out_features = stacked.weight_scale_2.shape[1]
    return backend.restore(select(stacked, index), out_features, in_features)


def join_rows(parts: Sequence[NVFP4Weight]) -> NVFP4Weight:
    """Matrices of one width, each below the last: an expert's gate and up."""
    if len(parts) == 1:
        return parts[0]
    return NVFP4Weight(
        torch.cat([part.codes for part in parts]),
        torch.cat([part.scales for part in parts]),
        torch.cat([part.global_scale.expand(part.out_features) for part in parts]),
        parts[0].in_features,
    )


def split_rows(matrix: NVFP4Weight, count: int) -> list[NVFP4Weight]:
    """Undo `join_rows` on what `unstack` gave. A part whose rows agree has one global scale."""
    rows, parts = matrix.out_features // count, []
    for start in range(0, matrix.out_features, rows):
        part = matrix.rows(slice(start, start + rows))
        scale = part.global_scale.reshape(-1)
        is_shared = scale.is_meta or bool((scale == scale[0]).all())
        parts.append(replace(part, global_scale=scale[0].clone()) if is_shared else part)
    return parts
