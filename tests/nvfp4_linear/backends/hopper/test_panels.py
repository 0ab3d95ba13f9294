"""WGMMA reads a panel that is a slice of one buffer as it reads a buffer of its own."""

import functools
import zlib
from pathlib import Path

import pytest
import tilelang.language as T
import torch
from tilelang.layout import make_full_bank_swizzled_layout

from nvfp4_linear import backends
from nvfp4_linear.backends.cuda.compiler import compile_for
from nvfp4_linear.backends.hopper.decode import decoder_for
from nvfp4_linear.backends.hopper.kernel import PRELUDE
from nvfp4_linear.backends.hopper.mainloop import describe_panels, wgmma
from nvfp4_linear.backends.hopper.tiling import A16_TILINGS, HopperTiling
from nvfp4_linear.backends.kernel_cache import KernelSpec, load_kernels
from tests.nvfp4_linear.backends.cuda.cases import DTYPES
from tests.nvfp4_linear.backends.cuda.machine_code import compile_all
from tests.nvfp4_linear.support import same_bits

DEPTHS = (64, 128, 256)
FORMS = [(tokens, dtype) for tokens in sorted({t.block_m for t in A16_TILINGS}) for dtype in DTYPES]


def running_sums(tokens, dtype, sliced):
    """A kernel that gives each thread's sums after each 64 columns of X."""
    tiling = HopperTiling(tokens, row_groups=1, k_groups=1, k_panels=4, stages=1)

    @T.macro
    def add_panel(panels, first_slice, panel, A, operands, sums, thread):
        for i in T.unroll(16):
            operands[i] = T.reinterpret(A[thread, panel * 16 + i], T.uint32)
        T.warpgroup_fence_operand(sums, num_regs=tiling.acc_size)
        T.warpgroup_arrive()
        for i in T.unroll(4):
            wgmma(tiling, decoder_for(dtype), operands, i * 4, panels, first_slice + i, sums)
        T.warpgroup_commit_batch()
        T.warpgroup_wait(0)
        T.warpgroup_fence_operand(sums, num_regs=tiling.acc_size)

    @T.macro
    def save(Out, panel, sums, thread):
        for i in T.unroll(tiling.acc_size):
            Out[panel, thread, i] = sums[i]

    @T.macro
    def add_own_buffer(X, panel, A, Out, operands, sums, thread):
        own = T.alloc_shared((tokens, 64), dtype)
        T.annotate_layout({own: make_full_bank_swizzled_layout(own)})
        for token, column in T.Parallel(tokens, 64):
            own[token, column] = X[token, panel * 64 + column]
        T.fence_proxy_async()
        T.sync_threads()
        add_panel(describe_panels(own, 0), 0, panel, A, operands, sums, thread)
        save(Out, panel, sums, thread)

    @T.prim_func
    def panels(
        X: T.Tensor((tokens, 256), dtype),
        A: T.Tensor((128, 64), T.int32),
        Out: T.Tensor((4, 128, tiling.acc_size), T.float32),
    ):
        with T.Kernel(1, threads=128, prelude=PRELUDE):
            thread = T.get_thread_binding()
            operands = T.alloc_local((16,), T.uint32)
            sums = T.alloc_local((tiling.acc_size,), T.float32)
            for i in T.unroll(tiling.acc_size):
                sums[i] = 0
            if sliced:
                whole = T.alloc_shared((4, tokens, 64), dtype)
                T.annotate_layout({whole: make_full_bank_swizzled_layout(whole)})
                for panel, token, column in T.Parallel(4, tokens, 64):
                    whole[panel, token, column] = X[token, panel * 64 + column]
                T.fence_proxy_async()
                T.sync_threads()
                for panel in T.unroll(4):
                    add_panel(
                        describe_panels(whole, 0), panel * 4, panel, A, operands, sums, thread
                    )
                    save(Out, panel, sums, thread)
            else:
                add_own_buffer(X, 0, A, Out, operands, sums, thread)
                add_own_buffer(X, 1, A, Out, operands, sums, thread)
                add_own_buffer(X, 2, A, Out, operands, sums, thread)
                add_own_buffer(X, 3, A, Out, operands, sums, thread)

    return compile_for("sm_90a", panels)


def spec(tokens, dtype, sliced):
    arguments = tokens, str(dtype).removeprefix("torch."), sliced
    name = "_".join(map(str, ("panels", zlib.crc32(Path(__file__).read_bytes()), *arguments)))
    sources = Path(backends.__file__).parent
    return KernelSpec(name, sources, functools.partial(running_sums, *arguments))


def test_the_kernels_compile():
    for code in compile_all([spec(8, torch.bfloat16, sliced) for sliced in (True, False)]):
        assert code.count("HGMMA") == 16


@pytest.fixture(scope="module")
def kernels():
    keys = [(*form, sliced) for form in FORMS for sliced in (True, False)]
    return dict(zip(keys, load_kernels([spec(*key) for key in keys]), strict=True))


@pytest.mark.hopper
@pytest.mark.parametrize("tokens, dtype", FORMS, ids=str)
def test_slices_give_the_bits_of_separate_buffers(tokens, dtype, kernels):
    x, a = (torch.randn(n, 256, device="cuda", dtype=dtype) for n in (tokens, 64))
    # WGMMA's register operand: warp, row, quad, slice, half, t, pair -> a thread's registers.
    operands = a.view(4, 2, 8, 16, 2, 4, 2).permute(0, 2, 5, 3, 4, 1, 6).reshape(128, 128)
    sums = torch.empty(2, 4, 128, tokens // 2, device="cuda")
    kernels[tokens, dtype, True](x, operands.view(torch.int32), sums[0])
    kernels[tokens, dtype, False](x, operands.view(torch.int32), sums[1])

    for depth in DEPTHS:
        sliced, separate = sums[:, depth // 64 - 1]
        assert same_bits(sliced, separate), depth
        product = sliced.view(4, 8, 4, tokens // 8, 2, 2).permute(0, 4, 1, 3, 2, 5).reshape(64, -1)
        expected = a[:, :depth].double() @ x[:, :depth].double().T
        bound = depth * 2**-23 * (a[:, :depth].double().abs() @ x[:, :depth].double().abs().T)
        assert ((product - expected).abs() <= bound).all(), depth
