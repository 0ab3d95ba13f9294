"""Two warps of a wide FP8 tiling round the last tokens, while the first are multiplied.

They use the quantizer's code, so a token has the same bits whichever kernel rounds it.
"""

from functools import partial
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import quantizer
from nvfp4_linear.backends.cuda.compiler import call, is_given
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, lanes_max, once, thread_anew
from nvfp4_linear.backends.cuda.pipeline import Pipeline, watchdog
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile
from nvfp4_linear.backends.cuda.tiling import WARP, Tiling

_VECTORS = 4  # that a lane has registers for
_LINE = 64  # columns in a cache line


class LateTokens(NamedTuple):
    X: Buffer  # in 16 bits
    Progress: Buffer  # how many have been taken, then how many of each token tile are done

    def first(self, scheduler: TileScheduler) -> PrimExpr:
        return scheduler.tokens - self.X.shape[0]

    def done(self, scheduler: TileScheduler, token: PrimExpr) -> PrimExpr:
        return T.access_ptr(self.Progress[1 + scheduler.token_tile(token)], "rw")


@T.macro
def round_late(late: LateTokens, scheduler: TileScheduler, X8: Buffer, TokenScale: Buffer) -> None:
    """A warp takes whichever token is next, so nothing waits for a block that has no SM."""
    lane, values = thread_anew() % WARP, T.alloc_local((_VECTORS, 4), T.uint32)
    take = partial(T.call_extern, "int32", "nvfp4::take_next", T.access_ptr(late.Progress[0], "rw"))
    row = once(take())
    while row < late.X.shape[0]:
        for column in T.unroll(lane * _LINE, late.X.shape[1], WARP * _LINE, unroll_factor=1):
            call("prefetch_line", T.access_ptr(late.X[row, column], "r"))
        token = late.first(scheduler) + row
        share = quantizer.Share(row, lane * VECTOR, WARP * VECTOR)
        store = partial(quantizer.store_token, X8, TokenScale, True, token)
        quantizer.load(late.X, share, values)
        quantizer.round_token(late.X, share, values, X8, partial(lanes_max, lanes=WARP), store)
        call("count_done", late.done(scheduler, token))
        row = take()


@T.macro
def await_rounding(
    tiling: Tiling, late: LateTokens, pipeline: Pipeline, scheduler: TileScheduler, work: WorkTile
) -> None:
    count = work.token + scheduler.token_count(work) - T.max(work.token, late.first(scheduler))
    if tiling.rounds_tokens and is_given(late.Progress) and count > 0:
        call("await_count", late.done(scheduler, work.token), count, *watchdog(pipeline))
