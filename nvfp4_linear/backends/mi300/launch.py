"""The compiled MI300 kernels of one GPU, dtype and setting, and how to call them."""

import functools

import torch
from torch import Tensor

from nvfp4_linear.backends.kernel_cache import KernelSpec, build_kernels
from nvfp4_linear.backends.mi300 import hip, layout
from nvfp4_linear.backends.mi300.compiler import kernel_spec
from nvfp4_linear.backends.mi300.tiling import (
    QUAD,
    QUANTIZER,
    VECTOR_COLUMNS,
    Tiling,
    tilings_of,
)
from nvfp4_linear.backends.selfcheck import Trial, launching
from nvfp4_linear.weight import Prepared

_VECTOR_BYTES = 16
# M, N and K end inside a second tile of every tiling, and inside a wave's second K tile.
_TRIAL_SHAPE = (131, 148, 1224)


def kernel_specs(dtype: torch.dtype, activations: str) -> dict[str, KernelSpec]:
    names = [*map(str, tilings_of(activations)), *([] if activations == "a16" else [QUANTIZER])]
    return {name: kernel_spec(name, dtype) for name in names}


class Kernels:
    """Every tiling of a setting, ready to run. Between them they serve any shape."""

    def __init__(self, device: torch.device, dtype: torch.dtype, activations: str) -> None:
        specs = kernel_specs(dtype, activations)
        code_objects = build_kernels(list(specs.values()))
        with hip.stream_on(device):
            self._kernels = dict(zip(specs, map(hip.Kernel, code_objects), strict=True))
        self.compute_units = hip.compute_units(device)

    def multiply(
        self, tiling: Tiling, x: Tensor, prepared: Prepared, bias: Tensor | None, out_features: int
    ) -> Tensor:
        """Allocates from PyTorch and waits for nothing, so a graph can capture it."""
        atoms, exponents, scale = prepared
        down, k_tiles, _ = atoms.shape
        tokens, quads = len(x), -(-out_features // QUAD)
        y = x.new_empty(tokens, quads * QUAD)
        tensors = {"W": atoms, "Exponents": exponents, "Scale": scale, "Y": y}
        # Without a bias the kernel reads one all the same, and ignores it.
        tensors["Bias"] = scale if bias is None else bias.to(x.dtype).contiguous()
        if tiling.precision == "fp8":
            tensors["X"], tensors["TokenScales"] = self.round_tokens(x)
        else:
            tensors["X"] = _in_whole_vectors(x)
        sizes = {
            "tokens": tokens,
            "x_vectors": tensors["X"].nbytes // tokens // _VECTOR_BYTES,
            "k_tiles": k_tiles,
            "down": down,
            "w_rows": out_features,
            "y_quads": quads,
            "scales": len(scale),
            "biases": len(tensors["Bias"]),
            "has_bias": int(bias is not None),
        }
        tiles = tiling.tiles(tokens, down * layout.STRIP)
        with hip.stream_on(x.device) as stream:
            self._kernels[str(tiling)].launch(tiles, stream, tensors, sizes)
        if out_features % QUAD:
            return y.new_empty(tokens, out_features).copy_(y[:, :out_features])
        return y

    def round_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [M, K] as bytes, padded with zeros to whole K tiles, and each token's scale."""
        x = _in_whole_vectors(x)
        tokens, columns = x.shape
        values = x.new_empty(tokens, columns + -columns % layout.BLOCK_K, dtype=torch.uint8)
        scales = x.new_empty(tokens, dtype=torch.float32)
        tensors = {"X": x, "Values": values, "Scales": scales}
        sizes = {
            "x_vectors": columns // VECTOR_COLUMNS,
            "vectors": values.shape[1] // VECTOR_COLUMNS,
        }
        with hip.stream_on(x.device) as stream:
            self._kernels[QUANTIZER].launch(tokens, stream, tensors, sizes | {"tokens": tokens})
        return values, scales


def _in_whole_vectors(x: Tensor) -> Tensor:
    """`x`, or a copy that is padded with zeros, whose rows follow each other in aligned vectors."""
    tokens, columns = x.shape
    if columns % VECTOR_COLUMNS == 0 and x.is_contiguous() and x.data_ptr() % _VECTOR_BYTES == 0:
        return x
    padded = x.new_zeros(tokens, columns + -columns % VECTOR_COLUMNS)
    padded[:, :columns] = x
    return padded


@functools.cache
def kernels_for(device: torch.device, dtype: torch.dtype, activations: str) -> Kernels:
    """They have passed their self-check, which also makes the driver load each."""
    kernels, tilings = Kernels(device, dtype, activations), tilings_of(activations)
    for precision in dict.fromkeys(tiling.precision for tiling in tilings):
        trial = Trial.of(_TRIAL_SHAPE, device, dtype, precision)
        arguments = trial.x, layout.prepare(trial.weight), trial.bias, trial.weight.out_features
        for tiling in tilings_of(precision):
            with launching(name := kernel_spec(str(tiling), dtype).name):
                trial.judge(name, kernels.multiply(tiling, *arguments))
    return kernels
