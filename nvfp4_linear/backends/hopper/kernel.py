"""The Hopper kernel."""

from pathlib import Path
from dataclasses import dataclass

import tilelang.language as T
from tilelang.layout import make_full_bank_swizzled_layout
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.hopper.decode import OPERAND_SCALE, decode_slice
from nvfp4_linear.backends.hopper.layout import BRICK, BRICK_WORDS, CODE_WORDS
from nvfp4_linear.backends.hopper.tiling import SLICES, WARP, WARPGROUP, Tiling

BAND_TOKENS = 1024
THIRD = BRICK_WORDS // 3
PASS_CONFIGS = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_loop_unswitching": True,
}


@dataclass(frozen=True)
class Ring:
    x: Buffer
    bricks: Buffer
    full: Buffer
    empty: Buffer


@dataclass(frozen=True)
class Walk:
    worker: PrimExpr
    workers: PrimExpr
    token_tiles: PrimExpr
    row_tiles: PrimExpr
    steps: PrimExpr
    shared_tiles: PrimExpr
    share: PrimExpr
    begin: PrimExpr
    end: PrimExpr
    first_tile: PrimExpr
    shared_pieces: PrimExpr
    pieces: PrimExpr


@dataclass(frozen=True)
class Piece:
    token: PrimExpr
    row_brick: PrimExpr
    first_step: PrimExpr
    end_step: PrimExpr
    helpers: PrimExpr


div, mod = T.truncdiv, T.truncmod


def ceildiv(a, b):
    return div(a + b - 1, b)


@T.macro
def start_walk(t, tokens, down, across, block, workers, shared_tiles, share):
    worker = workers - 1 - block
    token_tiles = ceildiv(tokens, t.tokens)
    row_tiles = ceildiv(down, t.row_bricks)
    steps = ceildiv(across, t.step_bricks)
    begin = worker * share
    end = T.min(begin + share, shared_tiles * steps)
    first_tile = T.alloc_var(T.int32, init=div(begin, steps))
    shared_pieces = T.alloc_var(T.int32, init=T.Select(begin < end, ceildiv(end, steps) - first_tile, 0))
    pieces = T.alloc_var(T.int32, init=shared_pieces + ceildiv(token_tiles * row_tiles - shared_tiles - worker, workers))
    return Walk(worker, workers, token_tiles, row_tiles, steps, shared_tiles, share, begin, end, first_tile, shared_pieces, pieces)


@T.macro
def find_piece(t, walk, index):
    is_shared = index < walk.shared_pieces
    whole_tile = walk.shared_tiles + walk.worker + (index - walk.shared_pieces) * walk.workers
    tile = T.alloc_var(T.int32, init=T.Select(is_shared, walk.first_tile + index, whole_tile))
    first_step = T.alloc_var(T.int32, init=T.Select(is_shared, T.max(walk.begin - tile * walk.steps, 0), 0))
    end_step = T.alloc_var(T.int32, init=T.Select(is_shared, T.min(walk.end - tile * walk.steps, walk.steps), walk.steps))
    band = BAND_TOKENS // t.tokens
    band_start = T.alloc_var(T.int32, init=div(tile, band * walk.row_tiles) * band)
    width = T.min(band, walk.token_tiles - band_start)
    within = tile - band_start * walk.row_tiles
    row_tile = T.alloc_var(T.int32, init=div(within, width))
    token = T.alloc_var(T.int32, init=(band_start + within - row_tile * width) * t.tokens)
    helpers = T.alloc_var(T.int32, init=ceildiv(walk.steps - end_step, walk.share))
    return Piece(token, row_tile * t.row_bricks, first_step, end_step, helpers)


@T.macro
def advance(t, stage: T.Ref, phase: T.Ref):
    stage += 1
    if stage == t.stages:
        stage = 0
        phase ^= 1


@T.macro
def produce(t, X, W, ring, walk, lane, ahead, mode):
    stage = T.alloc_var(T.int32, init=0)
    phase = T.alloc_var(T.int32, init=1)
    for index in T.serial(walk.pieces):
        piece = find_piece(t, walk, index)
        if index == 0:
            for i in T.unroll(lane, T.min(piece.end_step - piece.first_step, ahead) * t.row_bricks, WARP, unroll_factor=1):
                row = piece.row_brick + mod(i, t.row_bricks)
                third = (piece.first_step + div(i, t.row_bricks)) * t.step_bricks * 3
                if row < W.shape[0]:
                    size = T.min(t.step_bricks * 3, W.shape[1] - third) * THIRD * 4
                    T.call_extern("handle", "nvfp4::prefetch_to_l2", T.access_ptr(W[row, third, 0], "r"), size)
            T.pdl_sync()
            if mode == 1:
                T.pdl_trigger()
        for step in T.unroll(piece.first_step, piece.end_step, unroll_factor=1):
            T.mbarrier_wait_parity(ring.empty[stage], phase)
            brick = step * t.step_bricks
            T.tma_copy(
                W[piece.row_brick : piece.row_brick + t.row_bricks, brick * 3 : (brick + t.step_bricks) * 3, :],
                ring.bricks[stage % t.stages, :, :, :], barrier=ring.full[stage], leader_scope_threads=WARP,
                eviction_policy="evict_first" if t.evict else None,
            )
            T.tma_copy(
                X[piece.token : piece.token + t.tokens, step * t.depth : (step + 1) * t.depth],
                ring.x[stage % t.stages, :, :], barrier=ring.full[stage], leader_scope_threads=WARP,
            )
            if T.shuffle_elect(WARP):
                T.mbarrier_arrive(ring.full[stage])
            advance(t, stage, phase)
    if mode == 2:
        T.pdl_trigger()


@T.macro
def multiply_piece(t, dtype, ring, piece, sums, stage: T.Ref, phase: T.Ref, row_group, k_group, thread):
    bricks = t.down * t.across
    codes = T.alloc_local((bricks * SLICES,), T.uint32)
    scales = T.alloc_local((bricks * 2,), T.uint32)
    operands = T.alloc_local((2 * t.batch * 4,), T.uint32)
    x = T.alloc_local((1,), T.uint64)
    words = T.view(ring.bricks, (t.stages, t.row_bricks, t.step_bricks, BRICK_WORDS))
    previous = T.alloc_var(T.int32, init=-1)
    for i in T.unroll(t.sums):
        sums[i] = 0
    for _ in T.serial(piece.first_step, piece.end_step):
        panel = stage * t.step_bricks + k_group * t.across
        x[0] = T.call_extern("uint64", "nvfp4::describe_panel", T.access_ptr(ring.x, "r"), panel * t.tokens * 8)
        T.mbarrier_wait_parity(ring.full[stage], phase)
        for b in T.unroll(bricks):
            row = row_group * t.down + b % t.down
            column = k_group * t.across + b // t.down
            for i in T.vectorized(SLICES):
                codes[b * SLICES + i] = words[stage, row, column, thread * SLICES + i]
            for i in T.vectorized(2):
                scales[b * 2 + i] = words[stage, row, column, CODE_WORDS + thread // 4 * 2 + i]
        for batch in T.unroll(bricks * SLICES // t.batch):
            for j in T.unroll(t.batch):
                s = batch * t.batch + j
                decode_slice(codes[s], scales[s // 2], s % 2, operands, s % (2 * t.batch) * 4, dtype)
            T.warpgroup_arrive()
            for j in T.unroll(t.batch):
                s = batch * t.batch + j
                kind = {"bfloat16": "bf16", "float16": "fp16"}[dtype]
                T.ptx_wgmma_rs(
                    "float32", f"m64n{t.tokens}k16", True, kind, kind, "fp32",
                    operands.data, s % (2 * t.batch) * 4,
                    x[0], s // SLICES // t.down * t.tokens * 8 + s % SLICES * 2,
                    sums.data, s // SLICES % t.down * (t.tokens // 2), 1, 1, 1,
                )
            T.warpgroup_commit_batch()
            T.warpgroup_wait(1)
            if batch == 0:
                if previous >= 0 and thread % WARP == 0:
                    T.mbarrier_arrive(ring.empty[previous])
        previous = stage
        advance(t, stage, phase)
    T.warpgroup_wait(0)
    T.warpgroup_fence_operand(sums, num_regs=t.sums)
    if T.shuffle_elect(WARP):
        T.mbarrier_arrive(ring.empty[previous])


@T.macro
def sum_k_groups(t, sums, exchange, row_group, k_group, thread):
    T.sync_threads(1, t.consumers)
    if k_group > 0:
        for i in T.unroll(t.sums // 4):
            for j in T.vectorized(4):
                exchange[k_group - 1, row_group, i, thread * 4 + j] = sums[i * 4 + j]
    T.sync_threads(1, t.consumers)
    if k_group == 0:
        for other in T.unroll(t.k_groups - 1):
            for i in T.unroll(t.sums // 4):
                for j in T.vectorized(4):
                    sums[i * 4 + j] += exchange[other, row_group, i, thread * 4 + j]


@T.macro
def pass_on(t, sums, Slots, worker, warp, lane):
    for i in T.unroll(t.sums // 4):
        for j in T.vectorized(4):
            Slots[worker, warp, (i * WARP + lane) * 4 + j] = sums[i * 4 + j]
    T.sync_warp()
    if lane == 0:
        T.call_extern("handle", "nvfp4::raise_flag", T.access_ptr(Slots[worker, warp, t.sums * WARP], "w"))


@T.macro
def collect(t, sums, Slots, worker, helpers, warp, lane):
    if lane < helpers:
        T.call_extern("handle", "nvfp4::take_flag", T.access_ptr(Slots[worker + 1 + lane, warp, t.sums * WARP], "rw"))
    T.sync_warp()
    for h in T.unroll(helpers, unroll_factor=max(1, (16 if t.blocks_per_sm > 1 else 32) // t.sums)):
        for i in T.unroll(t.sums // 4):
            for j in T.vectorized(4):
                sums[i * 4 + j] += Slots[worker + 1 + h, warp, (i * WARP + lane) * 4 + j]


@T.macro
def store_tile(t, dtype, sums, factors, biases, Y, piece, row_group, thread):
    pair = T.alloc_local((2,), T.float32)
    for d in T.unroll(t.down):
        row = (piece.row_brick + row_group * t.down + d) * (BRICK // 2) + thread // 4
        if row < Y.shape[1]:
            for i in T.unroll(t.tokens // 4):
                token = piece.token + i // 2 * 8 + thread % 4 * 2 + i % 2
                for r in T.unroll(2):
                    pair[r] = sums[d * (t.tokens // 2) + i // 2 * 4 + r * 2 + i % 2] * factors[d * 2 + r] + biases[d * 2 + r]
                if token < Y.shape[0]:
                    for r in T.vectorized(2):
                        Y[token, row, r] = T.cast(pair[r], dtype)


@T.macro
def stage_tile(t, dtype, sums, factors, biases, Y, staging, piece, row_group, thread):
    pair = T.alloc_local((2,), T.float32)
    if thread < WARP:
        T.tma_store_wait(0)
    T.sync_threads(2 + row_group, WARPGROUP)
    for d in T.unroll(t.down):
        for i in T.unroll(t.tokens // 4):
            token = i // 2 * 8 + thread % 4 * 2 + i % 2
            for r in T.unroll(2):
                pair[r] = sums[d * (t.tokens // 2) + i // 2 * 4 + r * 2 + i % 2] * factors[d * 2 + r] + biases[d * 2 + r]
            for r in T.vectorized(2):
                staging[row_group * t.down + d, token, thread // 4 * 2 + r] = T.cast(pair[r], dtype)
    T.fence_proxy_async()
    T.sync_threads(2 + row_group, WARPGROUP)
    if thread < WARP:
        for d in T.unroll(t.down):
            row = (piece.row_brick + row_group * t.down + d) * BRICK
            T.tma_copy(staging[row_group * t.down + d, :, :], Y[piece.token : piece.token + t.tokens, row : row + BRICK], leader_scope_threads=WARP)


def program(t: Tiling, dtype: str) -> PrimFunc:
    tokens, columns, rows, down, thirds = (T.dynamic(n) for n in ("tokens", "columns", "rows", "down", "thirds"))
    scale_count, bias_count, slot_count = (T.dynamic(n) for n in ("scale_count", "bias_count", "slot_count"))
    octets = rows
    rows = rows * 8
    prelude = Path(__file__).with_suffix(".cuh").read_text()

    @T.prim_func
    def nvfp4_linear(
        X: T.Tensor((tokens, columns), dtype),
        W: T.Tensor((down, thirds, THIRD), T.uint32),
        Scale: T.Tensor((scale_count,), T.float32),
        Bias: T.Tensor((bias_count,), dtype),
        Y: T.Tensor((tokens, rows), dtype),
        Slots: T.Tensor((slot_count, t.row_groups * 4, t.slot_words), T.float32),
        workers: T.int32,
        shared_tiles: T.int32,
        share: T.int32,
        ahead: T.int32,
        mode: T.int32,
        skew: T.int32,
    ):
        with T.Kernel(workers, threads=t.threads, prelude=prelude) as block:
            T.annotate_min_blocks_per_sm(t.blocks_per_sm)
            xs = T.alloc_shared((t.stages, t.tokens, t.depth), dtype)
            bricks = T.alloc_shared((t.stages, t.row_bricks, t.step_bricks * 3, THIRD), T.uint32)
            exchange = T.alloc_shared((max(1, t.k_groups - 1), t.row_groups, t.sums // 4, WARPGROUP * 4), T.float32)
            T.annotate_layout({xs: make_full_bank_swizzled_layout(xs)})
            if t.staged:
                staging = T.alloc_shared((t.row_bricks, t.tokens, BRICK), dtype)
                T.annotate_layout({staging: make_full_bank_swizzled_layout(staging)})
            full = T.alloc_barrier([1] * t.stages)
            empty = T.alloc_barrier([t.consumers // WARP] * t.stages)
            ring = Ring(xs, bricks, full, empty)
            tx = T.get_thread_binding()
            if mode == 0:
                T.pdl_trigger()
            warp_index = T.alloc_var(T.int32, init=T.shfl_sync(tx // WARP, 0))
            if warp_index >= t.consumers // WARP:
                if t.registers is not None:
                    T.dec_max_nreg(t.registers[1])
                if warp_index == t.consumers // WARP:
                    walk = start_walk(t, tokens, down, div(thirds, 3), block, workers, shared_tiles, share)
                    produce(t, X, W, ring, walk, tx % WARP, ahead, mode)
            else:
                if t.registers is not None:
                    T.inc_max_nreg(t.registers[0])
                walk = start_walk(t, tokens, down, div(thirds, 3), block, workers, shared_tiles, share)
                sums = T.alloc_local((t.sums,), T.float32)
                factors = T.alloc_local((t.down * 2,), T.float32)
                biases = T.alloc_local((t.down * 2,), T.float32)
                stage = T.alloc_var(T.int32, init=0)
                phase = T.alloc_var(T.int32, init=0)
                group = warp_index >> 2
                row_group = mod(group, t.row_groups) if t.k_groups > 1 else group
                k_group = div(group, t.row_groups) if t.k_groups > 1 else 0
                thread = tx % WARPGROUP
                warp = row_group * 4 + thread // WARP
                for index in T.serial(walk.pieces):
                    piece = find_piece(t, walk, index)
                    if index == 0:
                        T.pdl_sync()
                        if t.staged:
                            if group == 1 and skew > 0 and piece.end_step - piece.first_step > skew:
                                T.mbarrier_wait_parity(ring.full[0], 0)
                                T.call_extern("handle", "__nanosleep", skew * 256)
                    for i in T.unroll(t.down * 2):
                        row = (piece.row_brick + row_group * t.down + i // 2) * BRICK + thread // 4 * 2 + i % 2
                        factors[i] = Scale[T.min(row, scale_count - 1)]
                        biases[i] = T.if_then_else(row < bias_count, T.cast(Bias[row], T.float32), 0.0)
                    multiply_piece(t, dtype, ring, piece, sums, stage, phase, row_group, k_group, thread)
                    if t.k_groups > 1:
                        sum_k_groups(t, sums, exchange, row_group, k_group, thread)
                    if k_group == 0:
                        if piece.first_step > 0:
                            pass_on(t, sums, Slots, walk.worker, warp, tx % WARP)
                        else:
                            if piece.helpers > 0:
                                collect(t, sums, Slots, walk.worker, piece.helpers, warp, tx % WARP)
                            for i in T.unroll(t.down * 2):
                                factors[i] *= OPERAND_SCALE
                            if t.staged:
                                stage_tile(t, dtype, sums, factors, biases, Y, staging, piece, row_group, thread)
                            else:
                                store_tile(t, dtype, sums, factors, biases, T.view(Y, (tokens, octets * 4, 2)), piece, row_group, thread)
                if t.staged:
                    if thread < WARP:
                        T.tma_store_wait(0)

    return nvfp4_linear
