"""From a warpgroup's accumulators to the output: scale, round, apply what is fused, and store.

WGMMA leaves thread 4q + t two rows by two tokens of each eight:

    acc[4i + 2r + j]    is    row 2q + r,    token 8i + 2t + j

In a gated matrix those rows are a gate and its up, so the activation needs no other thread.
nvfp4_linear/fusion.py states the fused steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr

from nvfp4_linear.backends.cuda import tma
from nvfp4_linear.backends.cuda.compiler import call
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, halvings, lanes_sum, narrow, once, widen
from nvfp4_linear.backends.cuda.norm import Norm, inverse_rms
from nvfp4_linear.backends.cuda.pipeline import Pipeline, alloc_pipeline, await_phase
from nvfp4_linear.backends.cuda.scheduler import TileScheduler, WorkTile, get_work, row_terms
from nvfp4_linear.backends.cuda.split_k import CONSUMERS_BARRIER
from nvfp4_linear.backends.cuda.tiling import WARP, WARPGROUP
from nvfp4_linear.backends.hopper.layout import ATOM
from nvfp4_linear.backends.hopper.rounding import LateTokens, await_rounding
from nvfp4_linear.backends.hopper.tiling import (
    EPILOGUE_STAGES,
    FP8Tiling,
    HopperCoord,
    HopperTiling,
)
from nvfp4_linear.fusion import Step

_TOKEN_LANES = ATOM // VECTOR  # threads that share a token when a tile is read by vectors
_TURNS_AHEAD = 4
_FIRST_GROUP_BARRIER = CONSUMERS_BARRIER + 1

Result = Callable[[PrimExpr, int], PrimExpr]  # scaled and biased, by the arguments of `acc_index`


class Gate(NamedTuple):
    """g sigmoid(g (linear + cubic g^2)) (u + offset), within limits: SwiGLU, GeGLU and kin."""

    gate_limit: PrimExpr
    up_limit: PrimExpr
    linear: PrimExpr
    cubic: PrimExpr
    offset: PrimExpr

    def __call__(self, gate: PrimExpr, up: PrimExpr) -> PrimExpr:
        return T.call_pure_extern("float32", "nvfp4::gated", gate, up, *self)


class Inputs(NamedTuple):
    Exponents: Buffer  # of FP8's rows. With two parts, gate and up rows alternate
    Scale: Buffer
    Bias: Buffer
    TokenScale: Buffer  # FP8's, or the sums of squares of NORMALIZE
    gain: float


@dataclass(frozen=True)
class Epilogue:
    steps: PrimExpr
    inputs: Inputs
    gate: Gate
    norm: Norm
    Y: Buffer
    Squares: Buffer
    pipeline: Pipeline  # of the next three, with a stage for each work tile
    places: Buffer  # its first token and row, and its peers
    row_terms: Buffer
    token_scales: Buffer
    staging: Buffer  # each warpgroup's tile, on its way out

    def has(self, step: Step) -> PrimExpr:
        return self.steps & step.value != 0

    @property
    def is_gated(self) -> PrimExpr:
        return self.inputs.Exponents.shape[1] > 1

    @property
    def rows(self) -> PrimExpr:
        """Of one matrix."""
        return self.Y.shape[1] * T.Select(self.has(Step.ACTIVATE), 2, 1)


@T.macro
def make_epilogue(
    tiling: HopperTiling,
    steps: PrimExpr,
    inputs: Inputs,
    gate: Gate,
    norm: Norm,
    Y: Buffer,
    Squares: Buffer,
    Stalled: Buffer,
) -> Epilogue:
    pipeline = alloc_pipeline(
        tiling, EPILOGUE_STAGES, tiling.loaders, Stalled, releasing_lanes=WARP
    )
    terms = T.alloc_shared((EPILOGUE_STAGES, tiling.block_n * 2), T.float32)
    token_scales = T.alloc_shared((EPILOGUE_STAGES, tiling.block_m), T.float32)
    places = T.alloc_shared((EPILOGUE_STAGES, 4), T.int32, scope="shared")
    staging = T.alloc_shared((tiling.row_groups, tiling.block_m * ATOM), Y.dtype)
    return Epilogue(
        steps, inputs, gate, norm, Y, Squares, pipeline, places, terms, token_scales, staging
    )


@T.macro
def load_terms(
    tiling: HopperTiling,
    out: Epilogue,
    scheduler: TileScheduler,
    late: LateTokens,
    loader: PrimExpr,
) -> None:
    """The loader warps' whole life. They work while the consumers are in the main loop."""
    for index in T.serial(scheduler.work_count):
        work, stage = get_work(tiling, scheduler, index), index % EPILOGUE_STAGES
        await_rounding(tiling, late, out.pipeline, scheduler, work)
        await_phase(out.pipeline, out.pipeline.empty(stage), index // EPILOGUE_STAGES % 2 ^ 1)
        if loader == 0:
            out.places[stage, 0], out.places[stage, 1] = work.token, work.row
            out.places[stage, 2] = work.peers
        if work.k_begin == 0:  # this worker owns the tile
            load_row_terms(tiling, out, stage, scheduler, work, loader)
            first, count = once(scheduler.x_token(work)), once(scheduler.token_count(work))
            if isinstance(tiling, FP8Tiling):
                for turn in T.unroll(0, tiling.block_m, tiling.loaders):  # all in flight at once
                    if turn < count - loader:
                        scale = out.inputs.TokenScale[first + loader + turn, 0]
                        out.token_scales[stage, loader + turn] = scale
            elif out.has(Step.NORMALIZE):
                load_inverse_rms(tiling, out, stage, first, count, scheduler.columns, loader)
            if not isinstance(tiling, FP8Tiling) and out.has(Step.ADD):
                prefetch_residual(tiling, out.norm, work, count, loader)
        call("arrive", out.pipeline.full(stage))


@T.macro
def prefetch_residual(
    tiling: HopperTiling, norm: Norm, work: WorkTile, count: PrimExpr, loader: PrimExpr
) -> None:
    """A thread asks for a token's 128 bytes of a row group."""
    for i in T.unroll(loader, count * tiling.row_groups, tiling.loaders, unroll_factor=1):
        token, row = work.token + i // tiling.row_groups, work.row + i % tiling.row_groups * ATOM
        if row < norm.Weight.shape[0]:
            call("prefetch_line", T.access_ptr(norm.Residual[token, row], "r"))
            call("prefetch_line", T.access_ptr(norm.Weight[row], "r"))


@T.macro
def load_row_terms(
    tiling: HopperTiling,
    out: Epilogue,
    stage: PrimExpr,
    scheduler: TileScheduler,
    work: WorkTile,
    loader: PrimExpr,
) -> None:
    Exponents, Scale, Bias = out.inputs[:3]
    for i in T.serial(loader, tiling.block_n, tiling.loaders):
        row = work.row + i
        stored_row = T.Select(out.is_gated, row % 2 * (scheduler.rows // 2) + row // 2, row)
        at = once(work.expert * scheduler.rows + stored_row)
        scale, bias = row_terms(at, Scale, Bias)
        factor = T.alloc_var(T.float32, init=out.inputs.gain)
        if isinstance(tiling, FP8Tiling):
            last = Exponents.shape[0] * Exponents.shape[1] - 1
            factor *= halvings(T.cast(Exponents[0, T.min(at, last)], T.int32))
        out.row_terms[stage, 2 * i], out.row_terms[stage, 2 * i + 1] = scale * factor, bias


@T.macro
def load_inverse_rms(
    tiling: HopperTiling,
    out: Epilogue,
    stage: PrimExpr,
    first: PrimExpr,
    count: PrimExpr,
    columns: PrimExpr,
    loader: PrimExpr,
) -> None:
    """Eight threads take a token. Its sums are asked for some turns ahead, to hide L2's latency."""
    TokenScale, lane = out.inputs.TokenScale, loader % _TOKEN_LANES
    stride = tiling.loaders // _TOKEN_LANES
    terms = T.alloc_local((VECTOR,), T.float32)
    for turn in T.serial(T.ceildiv(count, stride)):
        token = T.min(turn * stride + loader // _TOKEN_LANES, count - 1)
        if turn % _TURNS_AHEAD == 0:
            for ahead in T.unroll(1, _TURNS_AHEAD, unroll_factor=1):
                later = first + T.min(token + ahead * stride, count - 1)
                part = lane * TokenScale.shape[1] // _TOKEN_LANES
                call("prefetch_line", T.access_ptr(TokenScale[later, part], "r"))
        total = T.alloc_var(T.float32, init=0)
        for batch in T.serial(T.ceildiv(TokenScale.shape[1], _TOKEN_LANES * VECTOR)):
            for i in T.unroll(VECTOR):
                at = (batch * VECTOR + i) * _TOKEN_LANES + lane
                terms[i] = T.if_then_else(
                    at < TokenScale.shape[1], TokenScale[first + token, at], 0.0
                )
            for i in T.unroll(VECTOR):
                total += terms[i]
        squares = lanes_sum(total, _TOKEN_LANES)
        if lane == 0:
            out.token_scales[stage, token] = inverse_rms(squares, columns, out.norm.eps)


@T.macro
def await_terms(out: Epilogue, index: PrimExpr, work: WorkTile) -> tuple[PrimExpr, WorkTile]:
    """The stage with the `index`th tile's terms, and `work` without the wait for its divisions."""
    stage = index % EPILOGUE_STAGES
    await_phase(out.pipeline, out.pipeline.full(stage), index // EPILOGUE_STAGES % 2)
    token, row, peers = (out.places[stage, i] for i in (0, 1, 2))
    return stage, replace(work, token=token, row=row, peers=peers)


def acc_index(token: PrimExpr, r: PrimExpr) -> PrimExpr:
    """Of row 2q + r, and of the thread's own `token`th token."""
    return token // 2 * 4 + 2 * r + token % 2


def _tile_token(coord: HopperCoord, token: PrimExpr) -> PrimExpr:
    return token // 2 * 8 + coord.thread % 4 * 2 + token % 2


def _swizzled(token: PrimExpr, row: PrimExpr, width: int) -> PrimExpr:
    """Where TMA looks for an element of a tile that is 64 or 32 rows wide."""
    chunk = row // VECTOR ^ token * width // ATOM % (width // VECTOR)
    return token * width + chunk * VECTOR + row % VECTOR


@T.macro
def store_tile(
    tiling: HopperTiling,
    out: Epilogue,
    stage: PrimExpr,
    scheduler: TileScheduler,
    work: WorkTile,
    coord: HopperCoord,
    acc: Buffer,
) -> None:
    """Write the tile to shared memory, and let TMA store it while the next is multiplied."""
    if isinstance(tiling, FP8Tiling) or out.has(Step.NORMALIZE):
        for token in T.unroll(tiling.acc_size // 2):
            for r in T.unroll(2):
                acc[acc_index(token, r)] *= out.token_scales[stage, _tile_token(coord, token)]
    row = work.row + coord.row_group * ATOM
    if not isinstance(tiling, FP8Tiling) and out.has(Step.ADD):
        add_residual(tiling, out, stage, work.token, scheduler.token_count(work), row, coord, acc)
    else:
        result = start_staging(out, stage, coord, acc)
        if out.is_gated:
            stage_gated(tiling, out, coord, result)
        else:
            stage_plain(tiling, out, coord, result)
        T.fence_proxy_async()
        _sync_warpgroup(coord)
        if coord.thread == 0:
            # A gated tile is half as wide. If it is not activated, it has two parts: gate and up.
            width = T.Select(out.is_gated, ATOM // 2, ATOM)
            parts = T.Select(out.is_gated and not out.has(Step.ACTIVATE), 2, 1)
            shape = out.Y.shape[0], parts, T.truncdiv(out.Y.shape[1], parts)
            y_map = tma.tensor_map(out.Y, (scheduler.tile_tokens, 1, width), shape, 2 * width)
            for part in T.serial(parts):
                source = out.staging[coord.row_group, part * tiling.block_m * ATOM // 2]
                tma.store(source, y_map, (work.token, part, row // ATOM * width))
            T.tma_store_arrive()


def _sync_warpgroup(coord: HopperCoord) -> PrimExpr:
    return T.sync_threads(_FIRST_GROUP_BARRIER + coord.row_group, WARPGROUP)


@T.macro
def start_staging(out: Epilogue, stage: PrimExpr, coord: HopperCoord, acc: Buffer) -> Result:
    await_store(coord.thread)
    _sync_warpgroup(coord)
    terms = T.alloc_local((4,), T.float32)
    for i in T.vectorized(4):
        terms[i] = out.row_terms[stage, (coord.row_group * ATOM + coord.thread // 4 * 2) * 2 + i]
    return lambda token, r: acc[acc_index(token, r)] * terms[2 * r] + terms[2 * r + 1]


@T.macro
def stage_plain(tiling: HopperTiling, out: Epilogue, coord: HopperCoord, result: Result) -> None:
    for token in T.unroll(tiling.acc_size // 2):
        at = _swizzled(_tile_token(coord, token), coord.thread // 4 * 2, ATOM)
        pair = narrow(result(token, 0), result(token, 1), out.Y.dtype)
        T.sts32(out.staging[coord.row_group, at], pair)


@T.macro
def stage_gated(tiling: HopperTiling, out: Epilogue, coord: HopperCoord, result: Result) -> None:
    staging, group, q, half = out.staging, coord.row_group, coord.thread // 4, ATOM // 2
    if out.has(Step.ACTIVATE):
        for token in T.unroll(tiling.acc_size // 2):
            at = _swizzled(_tile_token(coord, token), q, half)
            rounded = narrow(result(token, 0), result(token, 1), staging.dtype)  # as if unfused
            staging[group, at] = out.gate(*widen(rounded, staging.dtype))
    else:
        for token in T.unroll(tiling.acc_size // 2):
            at = _swizzled(_tile_token(coord, token), q, half)
            for r in T.unroll(2):
                staging[group, r * tiling.block_m * half + at] = result(token, r)


@T.macro
def add_residual(
    tiling: HopperTiling,
    out: Epilogue,
    stage: PrimExpr,
    first: PrimExpr,
    count: PrimExpr,
    first_row: PrimExpr,
    coord: HopperCoord,
    acc: Buffer,
) -> None:
    """Step.ADD. Eight threads take a token in each turn, and no branch keeps the turns apart."""
    stride, norm, dtype, vector = WARPGROUP // _TOKEN_LANES, out.norm, out.Y.dtype, T.Ramp(0, 1, 4)
    own, in_tile = coord.thread // _TOKEN_LANES, coord.thread % _TOKEN_LANES * VECTOR
    token, row, turns = once(first + own), once(first_row + in_tile), -(-tiling.block_m // stride)
    left = once(T.Select(row < norm.Weight.shape[0], count - own, 0))
    residuals = T.alloc_local((turns, 4), T.uint32)
    weights, y, h = (T.alloc_local((4,), T.uint32) for _ in (0, 1, 2))
    weights[vector] = T.ldg128(norm.Weight[row], left > 0)
    for turn in T.unroll(turns):  # they arrive while the tile is staged
        ahead = turn * stride
        residuals[turn, vector] = T.ldg128(norm.Residual[token + ahead, row], ahead < left)
    stage_plain(tiling, out, coord, start_staging(out, stage, coord, acc))
    _sync_warpgroup(coord)

    at = _swizzled(own % tiling.block_m, in_tile, ATOM)
    for turn in T.unroll(turns):
        ahead, squares = turn * stride, T.alloc_var(T.float32, init=0)
        y[vector] = T.lds128(out.staging[coord.row_group, at + ahead * ATOM])
        for i in T.unroll(4):
            (a, b), (c, d) = widen(y[i], dtype), widen(residuals[turn, i], dtype)
            low, high, (low_weight, high_weight) = a + c, b + d, widen(weights[i], dtype)
            squares = squares + low * low + high * high
            h[i] = narrow(low, high, dtype)
            y[i] = narrow(low * low_weight, high * high_weight, dtype)
        T.stg128(out.Y[token + ahead, row], y[vector], ahead < left)
        T.stg128(norm.NewResidual[token + ahead, row], h[vector], ahead < left)
        total = T.reinterpret(lanes_sum(T.Select(left > 0, squares, 0.0), _TOKEN_LANES), T.uint32)
        T.stg32(out.Squares[token + ahead, row // ATOM], total, ahead < left and in_tile == 0)


@T.macro
def await_store(thread: PrimExpr) -> None:
    """Hold the thread that began the last store until TMA has read it out of shared memory."""
    if thread == 0:
        T.tma_store_wait(0)
