"""Run all of a layer's experts in two launches of the kernel, with no loop or wait on the host.

The kernel gathers each expert's tokens itself and writes a row for each route. PyTorch sorts the
routes, applies the activation and adds up each token's rows.
"""

from torch import Tensor

from nvfp4_linear.backends.mi300 import layout
from nvfp4_linear.backends.mi300.launch import Kernels, Routing
from nvfp4_linear.backends.mi300.tiling import choose_precision, choose_tiling
from nvfp4_linear.moe import Adapter, Experts


def run(
    kernels: Kernels,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    batch_invariant: bool,
    activations: str,
    adapter: Adapter | None,
) -> Tensor:
    count, up_rows = experts.up.weight_scale_2.shape
    hidden_size = x.shape[1]
    layout.check(experts.up, up_rows, hidden_size, (count,))
    layout.check(experts.down, hidden_size, experts.intermediate_size, (count,))

    busy = min(count, ids.numel())  # as if the routes were spread evenly
    tokens, rows = -(-ids.numel() // busy), busy * min(up_rows, hidden_size)
    precision = choose_precision(activations, tokens, batch_invariant)
    tiling = choose_tiling(precision, tokens, rows, kernels.compute_units, batch_invariant)
    routing = Routing.of(ids, count, tiling.block_m)

    projected = kernels.multiply(tiling, x, experts.up, experts.up_bias, routing)
    if adapter is not None:
        projected = projected.float() + adapter.up
    hidden = experts.activation.apply(projected).to(x.dtype)
    routing = routing._replace(top=1, weights=weights.contiguous())
    outputs = kernels.multiply(tiling, hidden, experts.down, experts.down_bias, routing)
    y = outputs.unflatten(0, ids.shape).sum(dim=1)  # in float32, rounded once
    return y if adapter is None else y.add_(adapter.down(hidden))
