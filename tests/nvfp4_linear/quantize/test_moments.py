import torch

from nvfp4_linear.quantize import absmax, global_scale_for, quantize
from nvfp4_linear.quantize.gptq import quantize_gptq
from nvfp4_linear.quantize.moments import Moments


def gathered(x, drift):
    moments = Moments(x.shape[1], "cpu")
    for batch in zip(x.chunk(4), drift.chunk(4), strict=True):
        moments.add(*batch)
    return moments


def test_drift_that_the_inputs_explain_is_corrected():
    x, truth, reader = torch.randn(8000, 32), torch.randn(48, 32), torch.randn(64, 48)
    moments = gathered(x, x @ truth.T)
    assert torch.dist(moments.correction(), truth) < 0.05 * truth.norm()
    assert torch.dist(moments.correction(reader), reader @ truth) < 0.05 * (reader @ truth).norm()


def test_drift_that_is_noise_is_mostly_left_alone():
    x, noise = torch.randn(400, 32), torch.randn(400, 256)
    least_squares = torch.linalg.lstsq(x, noise).solution
    assert gathered(x, noise).correction().norm() < 0.2 * least_squares.norm()


def test_without_drift_or_a_second_batch_there_is_no_correction():
    x, single = torch.randn(100, 16), Moments(16, "cpu")
    single.add(x, x)
    assert single.correction() == 0
    assert not gathered(x, 0 * x).correction().any()


def test_an_expert_with_few_tokens_does_about_as_well_as_search_on_new_ones():
    matrix = torch.randn(256, 128)
    searched = torch.dist(quantize(matrix).dequantize(), matrix)
    for tokens in 0, 1, 8, 64:
        moments = Moments(128, "cpu")
        moments.add(torch.randn(tokens, 128))
        weight = quantize_gptq(matrix, moments.hessian(), global_scale_for(absmax(matrix)))
        assert torch.dist(weight.dequantize(), matrix) < 1.1 * searched
