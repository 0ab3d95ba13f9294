"""The backend for H100 and H200: weights decoded in registers and fed to 16-bit WGMMA."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from nvfp4_linear.backends.base import Backend, Prepared
from nvfp4_linear.backends.hopper import layout
from nvfp4_linear.backends.hopper.launch import Launch, allocate, kernels_for
from nvfp4_linear.backends.hopper.schedule import Problem
from nvfp4_linear.backends.hopper.tiling import ROW_ALIGNMENT
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import NVFP4Weight


class HopperBackend(Backend):
    """Holds bricks as `weight`, nothing as `weight_scale`, and the global scale as a vector."""

    name = "hopper"
    summary = "TileLang WGMMA kernels with 16-bit activations"
    precisions = ("a16",)
    needs = "an NVIDIA GPU of compute capability 9.0"

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90a"

    def prepare(self, weight: NVFP4Weight) -> Prepared:
        nothing = weight.scales.new_empty(0)
        return Prepared(layout.pack(weight), nothing, weight.global_scale.reshape(-1))

    def restore(self, prepared: Prepared, out_features: int, in_features: int) -> NVFP4Weight:
        bricks, _, scale = prepared
        _check_shapes(bricks.shape, scale.shape, out_features, in_features)
        return NVFP4Weight(*layout.unpack(bricks, out_features), scale.squeeze(0), in_features)

    def linear(
        self,
        x: Tensor,
        prepared: Prepared,
        bias: Tensor | None,
        out_features: int,
        batch_invariant: bool,
        activations: str = "auto",
    ) -> Tensor:
        dtype, device = x.dtype, x.get_device()
        if dtype == torch.float32:
            return self.linear(x.bfloat16(), prepared, bias, out_features, batch_invariant).float()
        if device != torch._C._cuda_getDevice():  # TileLang would switch, and not switch back
            with torch.cuda.device(device):
                return self.linear(x, prepared, bias, out_features, batch_invariant)

        bricks, _, scale = prepared
        tokens, in_features = x.shape
        shapes = tokens, out_features, in_features, bricks.shape, scale.shape
        launch = _plan_call(device, dtype, *shapes, batch_invariant)
        if in_features % ROW_ALIGNMENT:
            x = pad(x, (0, -in_features % ROW_ALIGNMENT)).contiguous()
        elif x.stride() != (in_features, 1) or x.data_ptr() % 16:
            x = x.new_empty(tokens, in_features).copy_(x)
        if bias is not None and (bias.dtype != dtype or bias.stride() != (1,)):
            bias = x.new_empty(out_features).copy_(bias)
        rows = out_features + -out_features % ROW_ALIGNMENT
        y = allocate((tokens, rows), (rows, 1), dtype)
        launch(x, bricks, scale, bias, y)
        if rows != out_features:
            return y.new_empty(tokens, out_features).copy_(y[:, :out_features])
        return y

    def warm_up(self, device: torch.device, dtype: torch.dtype, activations: str = "auto") -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        kernels_for(index, torch.bfloat16 if dtype == torch.float32 else dtype)


@functools.lru_cache(maxsize=1 << 14)
def _plan_call(
    device: int,
    dtype: torch.dtype,
    tokens: int,
    out_features: int,
    in_features: int,
    bricks_shape: torch.Size,
    scale_shape: torch.Size,
    batch_invariant: bool,
) -> Launch:
    _check_shapes(bricks_shape, scale_shape, out_features, in_features)
    problem = Problem(tokens, out_features, in_features)
    return kernels_for(device, dtype).best_launch(problem, batch_invariant)


def _check_shapes(
    bricks_shape: torch.Size, scale_shape: torch.Size, out_features: int, in_features: int
) -> None:
    expected = layout.bricks_shape(out_features, in_features)
    if bricks_shape != expected or scale_shape not in ((1,), (out_features,)):
        raise NVFP4Error(
            f"The weight has shape {list(bricks_shape)} and its global scale {list(scale_shape)}, "
            f"but the hopper backend holds a {out_features} x {in_features} matrix as "
            f"{list(expected)} and [1]. Load weights with load_state_dict."
        )
