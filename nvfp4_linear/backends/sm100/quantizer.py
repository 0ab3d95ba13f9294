"""SM120's activation quantizer, writing the layout that layout.py draws."""

from functools import partial

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.sm100.layout import TILE_ROWS, scale_word
from nvfp4_linear.backends.sm120.quantizer import ATOM_BLOCKS, THREADS, headers, quantize_token


def program(method: str, dtype: str, arch: str) -> PrimFunc:
    """The outputs have whole tiles of rows. Those beyond X get zeros, as cuBLAS asks."""
    tokens, columns, padded, words = T.dynamic("tokens, columns, padded, words")
    down, across = T.dynamic("down, across")

    @T.prim_func
    def nvfp4_quantize(
        X: T.Tensor((tokens, columns), dtype),
        Codes: T.Tensor((padded, words), T.int32),
        Scales: T.Tensor((down, across, TILE_ROWS), T.int32),
        TokenScale: T.Tensor((padded,), T.float32),
    ) -> None:
        with T.Kernel(padded, threads=THREADS, prelude=headers(arch)) as token:
            store = partial(store_block, Codes, Scales, token)
            quantize_token(arch, method, X, token, across, TokenScale, lambda column: column, store)

    return nvfp4_quantize


@T.macro
def store_block(
    Codes: Buffer, Scales: Buffer, token: PrimExpr, block: PrimExpr, codes: Buffer, scales: PrimExpr
) -> None:
    for i in T.unroll(2):
        Codes[token, 2 * block + i] = T.reinterpret(codes[i], T.int32)
    if block % ATOM_BLOCKS == 0:
        Scales[token // TILE_ROWS, block // ATOM_BLOCKS, scale_word(token)] = scales
