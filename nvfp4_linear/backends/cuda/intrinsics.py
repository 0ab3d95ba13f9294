"""Small device-side tools: packed pairs, 16-byte vectors, and warp and block reductions."""

import tilelang.language as T
from tvm.tirx import Buffer, BufferLoad, PrimExpr

from nvfp4_linear.backends.cuda.tiling import ROW_ALIGNMENT, WARP

MMA_TYPES = {"bfloat16": "bf16", "float16": "fp16"}  # as TileLang's matrix intrinsics name them
VECTOR = ROW_ALIGNMENT  # columns
_PAIR_TYPES = {"bf16": "__nv_bfloat162", "fp16": "__half2"}


def once(value: PrimExpr) -> PrimExpr:
    """An int32 in a register. TileLang would paste the expression into each use."""
    return T.alloc_var(T.int32, init=value)


def kept(value: PrimExpr) -> PrimExpr:
    """For a register to keep, where the compiler would work it out again in every K tile.

    The whole warp must call it.
    """
    return T.call_extern(value.dtype, "nvfp4::kept", value)


def shared_address(first: BufferLoad) -> PrimExpr:
    return T.call_extern("int32", "nvfp4::shared_address", T.access_ptr(first, "r"))


@T.macro
def thread_anew() -> PrimExpr:
    """What is worked out from this is not held from before, in registers that a loop needs."""
    thread = once(T.call_extern("int32", "nvfp4::thread_anew"))
    return thread  # noqa: RET504 (naming it makes an expression of the register)


def both_halves(bits: int) -> PrimExpr:
    return T.uint32(bits << 16 | bits)


def scale_pair(pair: PrimExpr, scales: PrimExpr, high: PrimExpr, mma_type: str) -> PrimExpr:
    """Both floats of `pair`, times the low or the high one of `scales`."""
    multiply = f"nvfp4::scale_pair<{_PAIR_TYPES[mma_type]}>"
    return T.call_pure_extern("uint32", multiply, pair, scales, high)


def pair_type(dtype: str) -> str:
    return _PAIR_TYPES[MMA_TYPES[str(dtype)]]


def widen(pair: PrimExpr, dtype: str) -> tuple[PrimExpr, PrimExpr]:
    """A pair as two float32s, the low one first."""
    function = f"nvfp4::widen<{pair_type(dtype)}>"
    low, high = (T.call_pure_extern("float32", function, pair, half) for half in (0, 1))
    return low, high


def narrow(low: PrimExpr, high: PrimExpr, dtype: str) -> PrimExpr:
    """The nearest pair."""
    return T.call_pure_extern("uint32", f"nvfp4::narrow<{pair_type(dtype)}>", low, high)


def halvings(count: PrimExpr) -> PrimExpr:
    """2^-count as a float32."""
    return T.reinterpret((127 - count) << 23, T.float32)


def pick_bytes(low: PrimExpr, high: PrimExpr, selector: PrimExpr) -> PrimExpr:
    """PTX's `prmt`."""
    return T.call_pure_extern("uint32", "nvfp4::pick_bytes", low, high, selector)


@T.macro
def load_vector(X: Buffer, row: PrimExpr, column: PrimExpr) -> Buffer:
    """As float32; zeros outside X."""
    bits, values = T.alloc_local((4,), T.uint32), T.alloc_local((VECTOR,), T.float32)
    is_there = row >= 0 and row < X.shape[0] and column < X.shape[1]
    bits[T.Ramp(0, 1, 4)] = T.ldg128(X[row, column], is_there)
    for i in T.unroll(VECTOR):
        values[i] = T.cast(T.view(bits, (VECTOR,), X.dtype)[i], T.float32)
    return values


@T.macro
def store_vector(values: Buffer, Y: Buffer, row: PrimExpr, column: PrimExpr) -> None:
    """Rounded to Y's type, unless it lies beyond Y."""
    rounded = T.alloc_local((VECTOR,), Y.dtype)
    for i in T.unroll(VECTOR):
        rounded[i] = values[i]
    if row < Y.shape[0] and column < Y.shape[1]:
        T.stg128(Y[row, column], T.view(rounded, (4,), T.uint32)[T.Ramp(0, 1, 4)])


@T.macro
def lanes_max(value: PrimExpr, lanes: int) -> PrimExpr:
    """Over each run of `lanes` lanes, a power of two. The whole warp must call it."""
    largest = T.alloc_var(value.dtype, init=value)
    for level in T.unroll(lanes.bit_length() - 1):
        largest = T.max(largest, T.shfl_xor(largest, 1 << level))
    return largest


@T.macro
def lanes_sum(value: PrimExpr, lanes: int) -> PrimExpr:
    """As `lanes_max`. Every lane of a run gets the same bits."""
    total = T.alloc_var(value.dtype, init=value)
    for level in T.unroll(lanes.bit_length() - 1):
        total += T.shfl_xor(total, 1 << level)
    return total


@T.macro
def block_max(value: PrimExpr, threads: int) -> PrimExpr:
    """Over a block, all of whose threads must call it."""
    of_warps = T.alloc_shared((threads // WARP,), value.dtype)
    thread = T.get_thread_binding()
    of_warp = lanes_max(value, WARP)
    if thread % WARP == 0:
        of_warps[thread // WARP] = of_warp
    T.sync_threads()
    return lanes_max(of_warps[thread % (threads // WARP)], threads // WARP)


@T.macro
def warp_running_sum(value: PrimExpr) -> PrimExpr:
    """Of the lanes up to and with this one. The whole warp must call it."""
    total = T.alloc_var(value.dtype, init=value)
    for level in T.unroll(WARP.bit_length() - 1):
        before = T.shfl_up(total, 1 << level)
        if T.get_thread_binding() % WARP >= 1 << level:
            total += before
    return total


@T.macro
def block_running_sum(value: PrimExpr, threads: int) -> PrimExpr:
    """Of the threads up to and with this one. All must call it."""
    of_warps = T.alloc_shared((threads // WARP,), value.dtype)
    warp, lane = T.get_thread_binding() // WARP, T.get_thread_binding() % WARP
    in_warp = warp_running_sum(value)
    if lane == WARP - 1:
        of_warps[warp] = in_warp
    T.sync_threads()
    earlier_warps = warp_running_sum(T.if_then_else(lane < warp, of_warps[lane], 0))
    before = T.alloc_var(value.dtype, init=T.shfl_sync(earlier_warps, WARP - 1))
    return before + in_warp
