"""quantize_model(method="gptq") on modules of every shape."""

import copy

import pytest
import torch
from torch import nn

from nvfp4_linear import NVFP4Error, NVFP4Linear, quantize_model
from tests.nvfp4_linear.support import same_state


def mlp():
    return nn.Sequential(nn.Linear(64, 80), nn.ReLU(inplace=True), nn.Linear(80, 64))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.dropout = mlp(), nn.Dropout()

    def forward(self, x, memory=None):
        x += self.dropout(self.mlp(x))
        if memory is not None:
            x = memory["sum"] = x + memory.get("sum", 0)
        return x


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)
        self.blocks = nn.ModuleList(Residual() for _ in range(3))

    def forward(self, x):
        return self.last(input=self.middle(self.first(x)))

    def middle(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Skips(Stack):
    def middle(self, x):
        early = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](early.clone()) + early)


class SideChannel(Stack):
    def middle(self, x):
        memory = {}
        for block in self.blocks:
            x = block(x, memory)
        return x


class Recurrent(Stack):
    def middle(self, x):
        return super().middle(super().middle(x))


class Routed(Stack):
    def middle(self, x):
        choice, y = x[:, :3].argmax(dim=1), torch.zeros_like(x)
        for number, block in enumerate(self.blocks):
            y[choice == number] = block(x[choice == number])
        return y


def batches(count, device="cpu", dtype=torch.float32):
    """Inputs with few directions, as real ones have."""
    directions = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))
    return [(torch.randn(256, 8) @ directions).to(device, dtype) for _ in range(count)]


@torch.no_grad()
def error(model, original, x):
    return torch.dist(model.eval()(x.clone()).float(), original.eval()(x.clone()).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [mlp, Stack, Skips, SideChannel, Recurrent, Routed])
def test_it_beats_search_on_other_input(make, device, dtype):
    original = make().to(device, dtype)
    x, *calibration = batches(5, device, dtype)
    searched, calibrated = quantize_model(copy.deepcopy(original)), copy.deepcopy(original)
    quantize_model(calibrated, method="gptq", calibration=iter(calibration))
    assert all(module.training for module in calibrated.modules())
    assert not any(type(module) is nn.Linear for module in calibrated.modules())
    assert error(calibrated, original, x) < 0.6 * error(searched, original, x)


def test_a_finished_block_is_never_run_again():
    model, runs = Stack(), []
    for number, block in enumerate(model.blocks):
        block.dropout.register_forward_hook(lambda *_, number=number: runs.append(number))
    quantize_model(model, method="gptq", calibration=batches(2))
    assert runs.count(0) == runs.count(2)


def test_every_form_of_a_batch_gives_the_same_model_and_is_left_unchanged():
    original, inputs = Residual(), batches(2)
    before = copy.deepcopy(inputs)
    forms = inputs, [(x,) for x in inputs], [[x] for x in inputs], [{"x": x} for x in inputs]
    first, *others = (
        quantize_model(copy.deepcopy(original), method="gptq", calibration=form) for form in forms
    )
    assert all(same_state(first, other) for other in others)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


def test_a_loader_may_reuse_its_buffer_and_forward_may_take_a_whole_batch():
    class TakesOne(Residual):
        def forward(self, batch):
            return super().forward(batch["x"])

    model, inputs, buffer = TakesOne(), batches(2), torch.empty(256, 64)
    (expected := Residual()).load_state_dict(model.state_dict())
    quantize_model(expected, method="gptq", calibration=inputs)
    quantize_model(model, method="gptq", calibration=({"x": buffer.copy_(x)} for x in inputs))
    assert same_state(model, expected)


def test_noise_that_the_model_draws_is_not_taken_for_drift():
    class Noisy(Stack):
        def middle(self, x):
            return super().middle(x + 3 * torch.randn_like(x))

    original, (x, *calibration) = Noisy(), batches(5)
    searched, model = quantize_model(copy.deepcopy(original)), copy.deepcopy(original)
    before = torch.get_rng_state()
    quantize_model(model, method="gptq", calibration=calibration)
    assert torch.equal(torch.get_rng_state(), before)

    def output(each):
        torch.manual_seed(99)
        return each.eval()(x.clone())

    assert output(model).dist(output(original)) < output(searched).dist(output(original))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_works_in_other_modes(mode):
    original, (x, *calibration) = Stack(), batches(3)
    searched, model = quantize_model(copy.deepcopy(original)), copy.deepcopy(original)
    with mode():
        quantize_model(model, method="gptq", calibration=calibration)
    assert error(model, original, x) < 0.6 * error(searched, original, x)


def test_a_layer_that_no_batch_reaches_is_searched_and_reported(caplog):
    model = Stack()
    model.unused = linear = nn.Linear(64, 64)
    quantize_model(model, method="gptq", calibration=batches(1))
    assert same_state(model.unused, NVFP4Linear.from_linear(linear))
    assert "No batch passes through 'unused'" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give it calibration"),
        ({"calibration": []}, "no batch"),
        ({"calibration": torch.ones(2, 64)}, r"give \[batch\]"),
        ({"calibration": [torch.ones(2, 64), torch.ones(2, 3)]}, "fails on calibration batch 1"),
        ({"calibration": [torch.full((2, 64), torch.nan)]}, "inputs of first are not finite"),
        ({"calibration": [torch.ones(2, 64)], "method": "rtn"}, "uses no calibration"),
    ],
)
def test_bad_calibration_is_refused(options, message):
    with pytest.raises(NVFP4Error, match=message):
        quantize_model(Stack(), **{"method": "gptq"} | options)


def test_a_late_failure_changes_nothing():
    model = Stack()
    model.blocks[2].mlp[0].bias.data[0] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(NVFP4Error, match=r"inputs of blocks\.2\.mlp\.\d are not finite"):
        quantize_model(model, method="gptq", calibration=batches(2))
    assert same_state(model, before)
    assert not any("forward" in vars(m) or m._forward_hooks for m in model.modules())
