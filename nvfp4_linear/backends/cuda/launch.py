"""A family's compiled kernels on one GPU, and how to call them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nvfp4_linear.backends.cuda.schedule import MAX_TILES, Plan, Problem, late_tokens
from nvfp4_linear.backends.cuda.tiling import Tiling
from nvfp4_linear.backends.kernel_cache import KernelSpec, load_kernels
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.fusion import UNFUSED, Fused, Fusion, Step
from nvfp4_linear.weight import Prepared


class Launch(NamedTuple):
    # On the current device and stream: (x, prepared, bias, y, options).
    run: Callable[[Tensor, Prepared, Tensor | None, Tensor, Mapping[str, Any]], None]
    late_tokens: int  # that the quantizer may leave to the kernel


class Routing(NamedTuple):
    """For a multiply by experts. scheduler.ExpertMap describes the first three."""

    groups: Tensor
    top: int = 0
    is_ready: bool = False
    rows: Tensor | None = None  # each route's row in the sorted buffer, or -1
    x_is_sorted: bool = True


class Kernels:
    """Every tiling, ready to run. Between them they serve any shape and any number of tokens.

    A family whose kernels take more than X and W has a subclass.
    """

    takes_unsorted_routes: ClassVar[bool] = False
    scatters: ClassVar[bool] = False  # `multiply` can sort X itself

    def __init__(
        self,
        specs: Sequence[KernelSpec],
        tilings: Sequence[Tiling],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.device, self.dtype = device, dtype
        loaded = load_kernels(specs)
        self.names = dict(zip(tilings, (spec.name for spec in specs), strict=False))
        self.helpers = loaded[len(tilings) :]
        self._kernels = dict(zip(tilings, loaded, strict=False))
        self._no_bias, self._no_watchdog = self.absent(dtype), self.absent(torch.int32)
        self._no_partials = {t: self.absent(torch.float32, *t.partials_shape) for t in tilings}
        self._defaults = self.options()

    def options(self) -> dict[str, Any]:
        """The program's last parameters, in order, with what they are unless a call says."""
        return {"Groups": self.absent(torch.int32)}

    @classmethod
    def fuses(cls, fusion: Fusion, dtype: torch.dtype, prepared: Prepared, columns: int) -> bool:
        """Whether `multiply` has these steps."""
        return fusion.steps in cls.norm_steps(dtype, columns)

    @staticmethod
    def norm_steps(dtype: torch.dtype, columns: int) -> Step:
        """Those of a residual add and RMSNorm that it has."""
        return Step.NONE

    def multiply(
        self,
        launch: Launch,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        y: Tensor,
        fusion: Fusion = UNFUSED,
        routing: Routing | None = None,
    ) -> Fused:
        """Fill `y`. Matrices are contiguous, and their rows start on 16-byte boundaries."""
        x, options = self.operand(x)
        options |= self.call_options(y, fusion, routing)
        launch.run(x, prepared, bias, y, options)
        return Fused(y, options.get("NewResidual"), options.get("Squares"))

    def call_options(self, y: Tensor, fusion: Fusion, routing: Routing | None) -> dict[str, Any]:
        """The `options` that these change."""
        return {"Groups": routing.groups} if routing else {}

    def operand(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """X as the kernel reads it, and the options that go with it."""
        return x, {}

    def launch(
        self, problem: Problem, plan: Plan, stalled: Tensor | None = None, tile_tokens: int = 0
    ) -> Launch:
        """All that can be worked out before a call is, since a small kernel runs in 3 µs.

        With `stalled`, two int32s, a wait that would never end sets the first and gives up.
        Experts say how many `tile_tokens` their rows are padded to.
        """
        tiling, schedule = plan
        if problem.tiles(tiling) > MAX_TILES:
            raise NVFP4Error(
                f"{problem.tokens} tokens by {problem.rows} rows make more than {MAX_TILES} tiles, "
                "which is too many for one call. Split the batch."
            )
        kernel, no_bias, defaults = self._kernels[tiling], self._no_bias, self._defaults
        watchdog = self._no_watchdog if stalled is None else stalled
        fixed = watchdog, tile_tokens or problem.tile_tokens(tiling), *schedule
        workspace = (schedule.workers, *tiling.partials_shape) if schedule.split_tiles else None
        no_partials = self._no_partials[tiling]

        def run(
            x: Tensor, w: Prepared, bias: Tensor | None, y: Tensor, options: Mapping[str, Any]
        ) -> None:
            # Each call has its own workspace, so that streams and graphs never clash.
            partials = empty(workspace, torch.float32) if workspace else no_partials
            last = {**defaults, **options} if options else defaults
            kernel(x, *w, no_bias if bias is None else bias, y, partials, *fixed, *last.values())

        return Launch(run, late_tokens(problem, plan))

    def absent(self, dtype: torch.dtype, *shape: int) -> Any:
        """A tensor with no rows, already in the form that a kernel's arguments are converted to."""
        from tvm_ffi import from_dlpack

        return from_dlpack(torch.empty((0, *shape), dtype=dtype, device=self.device))

    def no_norm(self) -> dict[str, Any]:
        """In place of `norm_arguments`."""
        no_matrix = self.absent(self.dtype, 0)
        norm = {"Residual": no_matrix, "NormWeight": self.absent(self.dtype)}
        return norm | {"NewResidual": no_matrix, "eps": 0.0}


def norm_arguments(fusion: Fusion) -> dict[str, Any]:
    """Those of norm.Norm, with room for the new residual."""
    assert fusion.residual is not None
    new = empty(tuple(fusion.residual.shape), fusion.residual.dtype)
    inputs = {"Residual": fusion.residual, "NormWeight": fusion.norm_weight, "eps": fusion.eps}
    return inputs | {"NewResidual": new}


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On the current GPU. Like torch.compile's code, it skips the dispatcher, which takes 1 µs."""
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cuda(shape, _strides(shape), dtype)


@functools.lru_cache(maxsize=1 << 14)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(x: Tensor) -> bool:
    """Whether it is contiguous and starts on a 16-byte boundary."""
    return x.stride() == _strides(x.shape) and x.data_ptr() % 16 == 0


def aligned(x: Tensor) -> Tensor:
    return x if is_dense(x) else x.new_empty(x.shape).copy_(x)
