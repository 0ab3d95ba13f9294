import copy
import functools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from nvfp4_linear import NVFP4Error, NVFP4Linear, quantize_model, skipped_layers
from tests.nvfp4_linear.support import assert_is_product, same_state


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(64, 64) for name in names})


def swapped(model):
    return [name for name, module in model.named_modules() if isinstance(module, NVFP4Linear)]


@pytest.fixture
def model():
    return nn.ModuleDict(
        {
            "embed": nn.Embedding(8, 64),
            "attn": linears("q_proj", "k_proj", "v_proj", "o_proj"),
            "mlp": linears("gate", "gate_proj", "up_proj"),
            "lm_head": nn.Linear(64, 8),
        }
    )


def test_it_swaps_all_but_heads_and_routers(model, device):
    bias = model.to(device).eval().attn.q_proj.bias
    assert quantize_model(model) is model
    assert swapped(model) == [f"attn.{n}_proj" for n in "qkvo"] + ["mlp.gate_proj", "mlp.up_proj"]
    layer, x = model.attn.q_proj, torch.randn(3, 64, device=device)
    assert layer.bias is bias
    assert not layer.training
    assert_is_product(layer(x), x, layer)


def test_fused_siblings_share_the_global_scale_of_their_largest_weight(model):
    for layer, largest in ((model.attn.k_proj, 2), (model.attn.o_proj, 4), (model.mlp.up_proj, 8)):
        layer.weight.data[0, 0] = largest * 6 * 448
    quantize_model(model)
    scales = [model.get_submodule(name).weight_scale_2.item() for name in swapped(model)]
    assert scales == [2, 2, 2, 4, 8, 8]


def test_ignore_adds_to_what_is_left_alone(model):
    quantize_model(model, ignore=["mlp", r"re:attn\.[qk]"])
    assert swapped(model) == ["attn.v_proj", "attn.o_proj"]


def test_a_tower_is_spared_with_its_reason_unless_it_is_included_or_alone(model, caplog):
    model.vision_tower = linears("fc1", "fc2")
    alone = nn.ModuleDict({"vision_model": linears("fc1")})
    with caplog.at_level("INFO", "nvfp4_linear"):
        quantize_model(model, ignore=["attn", "mlp"], include=["fc2", "o_proj"])
    assert swapped(model) == ["vision_tower.fc2"]
    assert "'vision_tower.fc1': vision and audio layers" in caplog.text
    assert swapped(quantize_model(alone)) == ["vision_model.fc1"]


def test_a_pattern_that_matches_nothing_is_reported(model, caplog):
    quantize_model(model, ignore="atn")
    assert "'atn' matches no nn.Linear" in caplog.text


def test_a_model_without_linears_is_reported(caplog):
    quantize_model(nn.Sequential(nn.Conv1d(4, 4, 1)))
    assert "changed nothing" in caplog.text


def test_a_second_call_changes_nothing(model):
    once = copy.deepcopy(quantize_model(model))
    assert same_state(quantize_model(model), once)


def test_a_linear_held_under_two_names_stays_one_layer():
    linear = nn.Linear(64, 64)
    model = quantize_model(nn.Sequential(linear, linear))
    assert isinstance(model[0], NVFP4Linear)
    assert model[0] is model[1]


def test_a_damaged_weight_is_refused_by_name_before_anything_is_swapped(model):
    model.mlp.up_proj.weight.data[1, 2] = torch.nan
    with pytest.raises(NVFP4Error, match=r"mlp\.up_proj\.weight holds nan"):
        quantize_model(model)
    assert not swapped(model)


@pytest.mark.parametrize("setting", ["method", "backend", "activations"])
def test_an_unknown_setting_is_refused_before_anything_is_swapped(model, setting):
    with pytest.raises(NVFP4Error, match="'best'"):
        quantize_model(model, **{setting: "best"})
    assert not swapped(model)


def test_a_lone_linear_is_refused():
    with pytest.raises(NVFP4Error, match="from_linear"):
        quantize_model(nn.Linear(64, 64))


def test_multihead_attention_is_left_alone_and_reported(caplog):
    model = nn.ModuleDict({"attn": nn.MultiheadAttention(64, 2), "fc": nn.Linear(64, 64)})
    assert swapped(quantize_model(model)) == ["fc"]
    assert "'attn.out_proj': MultiheadAttention reads the weight itself" in caplog.text


def test_a_transformer_layer_with_a_fused_fast_path_still_runs():
    model = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).eval()
    x = torch.randn(1, 3, 64)
    with torch.no_grad():
        expected = model(x)
        assert torch.equal(quantize_model(model)(x), expected)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(64, 64), nn.Linear(64, 64)
        nn.init.eye_(self.called.weight)  # set-up code does not count


class ReadsInForward(Parent):
    @torch.no_grad()
    def forward(self, x):
        return self.called(x) @ self.read.weight


class ReadsThroughSuper(ReadsInForward):
    def forward(self, x):
        return super().forward(x) + 1


class ReadsInAProperty(Parent):
    @property
    def dtype(self):
        return self.read.weight.dtype


class ReadsInAGenerator(Parent):
    def forward(self, xs):
        return sum(x @ self.read.weight for x in xs)


class ReadsThroughAVariable(Parent):
    def forward(self, x):
        layer = self.read
        return self.called(x) * layer.weight.float().norm()


@pytest.mark.parametrize(
    "parent",
    [ReadsInForward, ReadsThroughSuper, ReadsInAProperty, ReadsInAGenerator, ReadsThroughAVariable],
)
def test_a_weight_that_its_parent_reads_is_left_alone(parent, caplog):
    assert swapped(quantize_model(parent())) == ["called"]
    assert f"'read': {parent.__name__} reads the weight itself" in caplog.text


def in_a_loop(self, x):
    for number, layer in enumerate(self.layers):
        x = x @ layer.weight * number
    return x


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: x.to(self.layers[0].weight.dtype), ["layers.1", "other"]),
        (lambda self, x: x @ self.layers[-1].weight, ["layers.0", "other"]),
        (lambda self, x, at: x @ self.layers[at].weight, ["other"]),
        (lambda self, x: sum(x @ each.weight for each in self.layers), ["other"]),
        (in_a_loop, ["other"]),
        (lambda self, x: [each(x) for each in self.layers], ["layers.0", "layers.1", "other"]),
    ],
)
def test_so_is_one_that_it_reads_in_a_list(forward, expected):
    model = type("Reader", (nn.Module,), {"forward": forward})()
    model.layers, model.other = nn.ModuleList(linears("a", "b").values()), nn.Linear(64, 64)
    assert swapped(quantize_model(model)) == expected


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: [x],
        lambda x: {"a": (x,)},
        lambda x: x.forward,
        functools.partial,
        lambda x: [x.weight],
    ],
)
def test_a_layer_that_is_also_held_where_no_swap_reaches_is_left_alone(hold):
    model = linears("held", "free")
    model.steps = hold(model.held)
    assert swapped(quantize_model(model)) == ["free"]
    assert skipped_layers(model) == {"held": "steps holds it too, and would keep the original"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [(nn.Module.double, "it computes in torch.float64"), (torch.compile, "torch.compile holds")],
)
def test_so_is_one_that_would_no_longer_run_or_no_longer_be_run(change, reason, caplog):
    model = linears("changed", "plain")
    model.changed = change(model.changed)
    assert swapped(quantize_model(model)) == ["plain"]
    assert reason in caplog.text


@pytest.mark.parametrize("bias", [torch.ones(64), nn.Parameter(torch.ones(1, 64))])
def test_a_linear_with_an_unusual_bias_is_left_alone(bias):
    model = linears("odd", "plain")
    del model.odd.bias
    model.odd.bias = bias
    assert swapped(quantize_model(model)) == ["plain"]
    assert "the bias is not" in skipped_layers(model)["odd"]


@pytest.mark.parametrize("patterns", [None, [nn.Linear]])
def test_a_pattern_that_is_no_string_is_refused(model, patterns):
    with pytest.raises(NVFP4Error, match=r"ignore holds .* expected names"):
        quantize_model(model, patterns)


def test_a_model_that_was_quantized_in_inference_mode_has_gradients():
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(64, requires_grad=True)
    with torch.inference_mode():
        quantize_model(model)
    model(x).sum().backward()
    torch.testing.assert_close(x.grad, model[0].dequantize().sum(dim=0))


def test_include_overrules_a_read_only_if_forward_cannot_reach_it():
    assert swapped(quantize_model(ReadsInAProperty(), include="read")) == ["read", "called"]
    assert swapped(quantize_model(ReadsThroughSuper(), include="read")) == ["called"]


def test_what_a_linear_has_gained_survives_the_swap(model):
    linear = model.attn.o_proj
    linear.tag, linear.gain = "mine", nn.Parameter(torch.ones(3))
    layer = quantize_model(model).attn.o_proj
    assert isinstance(layer, NVFP4Linear)
    assert (layer.tag, layer.gain is linear.gain) == ("mine", True)


class MyExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.ones(2, 8, 8))


def test_it_tells_how_much_it_quantized_and_why_not_the_rest(model, caplog):
    model.conv, model.mixture = nn.Conv1d(4, 4, 1), MyExperts()
    with pytest.raises(NVFP4Error, match="has not been through"):
        skipped_layers(model)
    with caplog.at_level("INFO", "nvfp4_linear"):
        quantize_model(model, ignore="o_proj")
    assert skipped_layers(model) == {
        "embed": "embeddings",
        "attn.o_proj": "matched by ignore",
        "mlp.gate": "output heads and routers",
        "lm_head": "output heads and routers",
        "conv": "Conv1d is not a linear layer",
        "mixture": "MyExperts holds experts in a form that NVFP4Experts lacks",
    }
    assert "swapped 5 layers and left 6: 20,480 of 30,300 weights (68%)" in caplog.text
    assert ["mixture" in r.message for r in caplog.records if r.levelname == "WARNING"] == [True]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class WithMethod(nn.Linear):
    def fold(self):
        return self.weight.sum()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.update({"odd": Doubling(64, 64)}), "a forward of its own"),
        (lambda model: model.odd.register_forward_hook(print), "hooks"),
        (lambda model: model.odd.register_full_backward_hook(print), "hooks"),
        (lambda model: setattr(model.embed, "weight", model.odd.weight), "tied"),
        (lambda model: weight_norm(model.odd), "computed"),
        (lambda model: weight_norm(model.odd, "bias"), "computed"),
        (lambda model: model.odd.register_full_backward_pre_hook(print), "hooks"),
        (lambda model: model.odd.register_load_state_dict_post_hook(print), "hooks"),
        (lambda model: model.odd.weight.register_hook(print), "hooks"),
        (lambda model: model.update({"odd": WithMethod(64, 64)}), "a fold of its own"),
        (lambda model: model.update({"odd": nn.LazyLinear(64)}), "lazy"),
    ],
)
def test_a_linear_that_does_more_than_multiply_is_left_alone(change, reason, caplog):
    model = linears("odd", "plain")
    model.embed = nn.Embedding(64, 64)
    change(model)
    assert swapped(quantize_model(model)) == ["plain"]
    assert "'odd'" in caplog.text
    assert reason in caplog.text
    assert reason in skipped_layers(model)["odd"]


def test_a_llama_computes_what_its_dequantized_weights_do():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=80, num_hidden_layers=2, num_attention_heads=2
    )
    dense = transformers.LlamaForCausalLM(config)
    model = quantize_model(copy.deepcopy(dense))
    assert len(swapped(model)) == 14
    for name in swapped(model):
        dense.get_submodule(name).weight.data = model.get_submodule(name).dequantize()
    tokens = torch.randint(config.vocab_size, (2, 9))
    torch.testing.assert_close(model(tokens).logits, dense(tokens).logits)


def test_the_library_imports_no_engine_and_no_compiler():
    code = "import sys, nvfp4_linear; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"vllm", "transformers", "weight_tools", "tilelang"}.isdisjoint(modules)
