"""The sm100 backend's host code, wherever it can run.

On a CPU, PyTorch stands in for both kernels and for cuBLAS. On Hopper only cuBLAS is replaced.
"""

import logging
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.backends import BACKENDS, choice, sm100
from nvfp4_linear.backends.reference import rounded_tokens
from nvfp4_linear.backends.sm100 import layout
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize.tokens import quantize_tokens
from tests.nvfp4_linear.backends.cuda.cases import DTYPES, awkward_tokens, random_weight
from tests.nvfp4_linear.backends.sm100.cases import scaled_mm
from tests.nvfp4_linear.backends.sm120.cases import tied_tokens
from tests.nvfp4_linear.support import same_bits

BACKEND = BACKENDS["sm100"]
on_a_gpu = pytest.mark.nvidia(9, 10, 11)
everywhere = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=on_a_gpu)])


def quantizer(x, codes, scales, token_scales):
    assert x.is_contiguous() and x.shape[1] % 8 == x.data_ptr() % 16 == 0
    held = layout.prepare(quantize_tokens(pad(x, (0, 0, 0, len(codes) - len(x)))))
    for target, source in zip((codes, scales, token_scales), held, strict=True):
        target.copy_(source.view(target.dtype))


def epilogue(product, token_scales, scale, bias, y):
    width = y.shape[1]
    assert product.is_contiguous() and bias.dtype == y.dtype and width % 8 == 0
    scale = scale[torch.arange(width).clamp(max=len(scale) - 1)]
    y.copy_(product[:, :width] * scale * token_scales[:, None] + pad(bias, (0, width - len(bias))))


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, place):
    if place == "cpu":
        monkeypatch.setattr(sm100, "load_kernels", lambda specs: (quantizer, epilogue))
    if place == "cpu" or torch.cuda.get_device_capability()[0] == 9:
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    yield
    sm100.checked_kernels.cache_clear()


@everywhere
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32], ids=str)
def test_any_shape_is_the_product_rounded_twice(place, dtype):
    """Once to bfloat16 by cuBLAS, and once at the end."""
    held_as = torch.float16 if dtype == torch.float16 else torch.bfloat16
    for tokens, rows, columns in (1, 1, 5), (3, 160, 72), (129, 131, 576), (17, 1160, 4232):
        weight, bias = random_weight(rows, columns, place, (0x20, 0x48)), torch.randn(rows)
        x = torch.randn(tokens, 2 * columns) * 10 ** (-3 * torch.rand(tokens, 1))
        x, bias = x.to(place, held_as).to(dtype)[:, ::2], bias.to(place, held_as).float()
        one_scale = replace(weight, global_scale=weight.global_scale[0])
        for w, b in (weight, bias), (one_scale, None):
            y = BACKEND.linear(x, BACKEND.prepare(w), b, rows, False)
            inputs, matrix = rounded_tokens(x, "fp4").double(), w.dequantize().double()
            product = inputs @ matrix.T
            exact = product if b is None else product + b
            summing = 2**-20 * (inputs.abs() @ matrix.abs().T) + 2**-24
            rounding = 2**-8 * product.abs() + torch.finfo(held_as).eps / 2 * exact.abs()
            assert (y.dtype, y.shape, y.is_contiguous()) == (dtype, (tokens, rows), True)
            assert ((y - exact).abs() <= 1.01 * rounding + summing).all()


@everywhere
def test_float16_sums_are_scaled_before_they_become_float16(place):
    weight = random_weight(4, 256, place)
    weight.codes.fill_(0x77), weight.scales.fill_(0x7E), weight.global_scale.fill_(2.0**-30)
    x = torch.full((1, 256), 57344.0, dtype=torch.float16, device=place)
    y = BACKEND.linear(x, BACKEND.prepare(weight), None, 4, False)
    assert y.unique().item() == pytest.approx(256 * 57344 * 6 * 448 * 2.0**-30, rel=2**-8)


@everywhere
def test_batch_invariant_mode_gives_cublas_one_shape(place, monkeypatch):
    prepared = BACKEND.prepare(random_weight(24, 1200, place))
    x = torch.randn(300, 1200, dtype=torch.bfloat16, device=place)
    x[0, 7] = torch.nan
    BACKEND.warm_up(x.device, x.dtype)
    shapes, matmul = set(), torch._scaled_mm
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, *rest, **kw: shapes.add(a.shape) or matmul(a, *rest, **kw)
    )
    whole, *parts = (
        BACKEND.linear(part, prepared, None, 24, True) for part in (x, *x[1:].split([1, 20, 278]))
    )
    assert same_bits(torch.cat(parts), whole[1:]) and whole[0].isnan().all()
    assert len(shapes) == 1


@on_a_gpu
@pytest.mark.parametrize("place", ["cuda"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_quantizer_gives_the_references_bytes(place, dtype):
    kernels = sm100.checked_kernels(torch.device(place, 0), dtype)
    for x in *(awkward_tokens(columns, dtype) for columns in (8, 72, 4104)), tied_tokens(dtype):
        codes, scales, token_scales = kernels.quantize(x.cuda())
        expected = layout.prepare(quantize_tokens(x))
        assert codes.cpu().equal(expected.weight) and scales.cpu().equal(expected.weight_scale)
        found, exactly = token_scales[: len(x)].cpu(), {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(found, expected.weight_scale_2, **exactly)


def refuses(*arguments, **options):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def reads_another_layout(a, b, scale_a, scale_b, out_dtype):
    rolled = scale_b.view(torch.uint8).roll(4).view(scale_b.dtype)
    return scaled_mm(a, b, scale_a, rolled, out_dtype)


@pytest.mark.parametrize("place", ["cpu"])
@pytest.mark.parametrize(
    "matmul, backend, warning",
    [
        (scaled_mm, "sm100", ""),
        (refuses, "reference", "could not run its self-check: CUBLAS_STATUS_NOT_SUPPORTED"),
        (reads_another_layout, "reference", "failed its self-check"),
    ],
)
def test_the_self_check_guards_cublas(matmul, backend, warning, monkeypatch, caplog):
    monkeypatch.setattr(choice, "architecture", lambda device: "sm_100a")
    monkeypatch.setattr(choice, "_failure", choice._failure.__wrapped__)
    monkeypatch.setattr(torch, "_scaled_mm", matmul)
    with caplog.at_level(logging.WARNING):
        assert NVFP4Linear(64, 8, activations="fp4").backend == backend
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


@pytest.mark.parametrize("place", ["cpu"])
def test_16_bits_are_never_silently_rounded():
    prepared = BACKEND.prepare(random_weight(8, 64, "cpu"))
    with pytest.raises(NVFP4Error, match="sm100 has no a16 activations"):
        BACKEND.linear(torch.ones(1, 64), prepared, None, 8, False, "a16")
