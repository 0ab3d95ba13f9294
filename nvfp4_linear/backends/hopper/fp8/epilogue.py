"""From a warpgroup's sums to the output. Tokens are WGMMA's M here, so within each part

sums[4 i + 2 r + j]    is    token 16 warp + 8 r + lane / 4,    row 8 i + 2 (lane % 4) + j
"""

import tilelang.language as T
from tilelang.layout import make_full_bank_swizzled_layout
from tvm.tirx import Buffer

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, row_terms
from nvfp4_linear.backends.cuda.split_k import CONSUMERS_BARRIER
from nvfp4_linear.backends.cuda.tiling import WARPGROUP
from nvfp4_linear.backends.hopper.epilogue import RowTerms, await_store
from nvfp4_linear.backends.hopper.fp8.tiling import GROUPS, PART, PART_SUMS, FP8Coord, FP8Tiling
from nvfp4_linear.fp8 import FP8_BLOCK

_PANEL = 64  # rows of W whose outputs fill one swizzled line
_PANELS = FP8_BLOCK // _PANEL
_FIRST_GROUP_BARRIER = CONSUMERS_BARRIER + 1 + GROUPS


@T.macro
def load_row_terms(
    scheduler: TileScheduler, work: WorkTile, coord: FP8Coord, Scale: Buffer, Bias: Buffer
) -> RowTerms:
    """Of one row a thread. There are no registers for the 32 rows that it has sums of."""
    scale, bias = T.alloc_local((1,), T.float32), T.alloc_local((1,), Bias.dtype)
    scale[0], bias[0] = row_terms(scheduler, work, coord.thread, Scale, Bias)
    return RowTerms(scale, bias)


@T.macro
def store_tile(
    tiling: FP8Tiling, work: WorkTile, coord: FP8Coord, acc: Buffer, terms: RowTerms, Y: Buffer
) -> None:
    """Write the tile to shared memory, and let TMA store it while the next is multiplied."""
    staging = T.alloc_shared((_PANELS, tiling.block_m, _PANEL), Y.dtype)
    T.annotate_layout({staging: make_full_bank_swizzled_layout(staging)})
    all_terms = T.alloc_shared((GROUPS, FP8_BLOCK * 2), T.float32)
    own_terms, pair = T.alloc_local((4,), T.float32), T.alloc_local((2,), T.float32)
    all_terms[coord.group, coord.thread * 2] = terms.scales[0]
    all_terms[coord.group, coord.thread * 2 + 1] = terms.biases[0]
    await_store(coord.thread)
    T.sync_threads(_FIRST_GROUP_BARRIER + coord.group, WARPGROUP)
    for i in T.unroll(FP8_BLOCK // 8):
        for j in T.vectorized(4):
            own_terms[j] = all_terms[coord.group, (8 * i + coord.lane % 4 * 2) * 2 + j]
        for p in T.unroll(tiling.parts):
            for r in T.unroll(2):
                for j in T.unroll(2):
                    total = acc[p * PART_SUMS + 4 * i + 2 * r + j]
                    pair[j] = total * own_terms[2 * j] + own_terms[2 * j + 1]
                token, row = coord.token + p * PART + 8 * r, i % 8 * 8 + coord.lane % 4 * 2
                for j in T.vectorized(2):
                    staging[i // 8, token, row + j] = T.cast(pair[j], Y.dtype)
    T.fence_proxy_async()
    T.sync_threads(_FIRST_GROUP_BARRIER + coord.group, WARPGROUP)
    if coord.thread == 0:
        target = tma.tensor_map(Y, (tiling.group_tokens, _PANEL), swizzled=True)
        first = coord.group * tiling.group_tokens
        for panel in T.unroll(_PANELS):
            corner = work.token + first, work.row + panel * _PANEL
            tma.store(staging[panel, first, 0], target, corner)
        T.tma_store_arrive()
