"""What an adapter, such as LoRA, adds to frozen experts."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Adapter(NamedTuple):
    """For one call. A slot is one token's choice of one expert: ids[m, t] is slot m * top + t."""

    up: Tensor  # [slots, parts * I], added to each slot's first projection
    down: Callable[[Tensor], Tensor]  # from the activations, [slots, I], to what is added to y
