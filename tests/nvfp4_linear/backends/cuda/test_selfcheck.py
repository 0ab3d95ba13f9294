"""The self-check of Hopper's FP8 quantizers, with stand-ins for their kernels. Needs no GPU."""

from functools import partial

import pytest
import torch

from nvfp4_linear.backends import hopper
from nvfp4_linear.backends.cuda import fp8, launch
from nvfp4_linear.backends.cuda.selfcheck import check_quantizers
from nvfp4_linear.errors import KernelError

FORMS = range(len(hopper.FP8.helpers))


def check(monkeypatch, wrong_form):
    def quantizer(form, x, x8, scales, *_):
        x8[-1, -1] = form == wrong_form

    monkeypatch.setattr(launch, "load_kernels", lambda _: [partial(quantizer, f) for f in FORMS])
    monkeypatch.setattr(launch.Kernels, "absent", lambda *_: None)
    for module in launch, fp8:
        monkeypatch.setattr(module, "empty", lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    kernels = hopper.FP8.kernels([], [], torch.device("cpu"), torch.bfloat16)
    check_quantizers(kernels, torch.ones(3, 64, dtype=torch.bfloat16))


@pytest.mark.parametrize("form", FORMS)
def test_one_wrong_byte_from_any_quantizer_is_noticed(form, monkeypatch):
    check(monkeypatch, None)
    with pytest.raises(KernelError, match="rounded differently"):
        check(monkeypatch, form)
