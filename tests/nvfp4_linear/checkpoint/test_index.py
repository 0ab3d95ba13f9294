"""The index, on tensors that the tests encode themselves."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.formats import describe
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.mxfp4 import exact_global_scale, recode
from nvfp4_linear.checkpoint.scheme import W4A4, W4A16
from tests.nvfp4_linear.checkpoint.layouts import E2M1, E4M3, FP8, NVFP4, encode, stack
from tests.nvfp4_linear.checkpoint.samples import settings_of

LAYER, ATTENTION, MOE = "layers.0.mlp.down_proj", "layers.0.self_attn", "layers.0.mlp"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
OURS = {"quant_method": "nvfp4_tl", "format_version": 1}
CONFIGS = [None, {"quant_method": "fp8"}, MODELOPT | {"ignore": ["*"]}, settings_of("ct_mixed")]
CONFIGS += [{"quant_method": "quark"}, MODELOPT | {"quant_method": "w4afp8"}]
ENDINGS = (
    ".weight .weight_packed .weight_scale _weight_scale .scale _blocks _scales .weight_scale_2"
)
ENDINGS += " .input_scale .bias _bias .k_scale"
ONE = torch.tensor(1.0)


def index_of(tensors, quantization=MODELOPT, **config):
    index = Index(config, describe(quantization), {n: Spec.of(t) for n, t in tensors.items()})

    def read_stored(name, expert):
        return tensors[name] if expert is None else tensors[name][expert]

    return index, lambda name, _=None: index.read(read_stored, name)


def assert_holds(index, read, dense):
    assert (index.faults, index.plain, index.layers.keys()) == ({}, [], dense.keys())
    assert all(torch.equal(index.layers[name].dequantize(read), dense[name]) for name in dense)


def nvfp4(layer=LAYER):
    return encode(layer, torch.randn(8, 32), "modelopt")[0]


def experts(style):
    tensors, dense = {}, {}
    for expert in range(3):
        for leaf, shape in (
            ("gate_proj", (128, 256)),
            ("up_proj", (128, 256)),
            ("down_proj", (256, 128)),
        ):
            layer = f"{MOE}.experts.{expert}.{leaf}"
            stored, dense[layer] = encode(layer, torch.randn(shape) * 2**expert, style)
            tensors |= stored
    return tensors, dense


@pytest.mark.parametrize("quantization", CONFIGS)
@pytest.mark.parametrize("style", [*NVFP4, *FP8, "mxfp4"])
def test_the_tensors_decide_whatever_the_config_says(style, quantization):
    stored, dense = encode(LAYER, torch.randn(200, 288), style)
    index, read = index_of(stored | nvfp4("other") | {"fc.weight": torch.ones(4, 4)}, quantization)
    assert (index.faults, index.plain) == ({}, ["fc.weight"])
    assert torch.equal(index.layers[LAYER].dequantize(read), dense)


@pytest.mark.parametrize("style", [*NVFP4, "fp8", "fp8 by row", "fp8 by block", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("parent", ["{parent}", "{parent}.experts", "{parent}.switch_mlp"])
def test_stacks_are_listed_as_single_experts(style, fuses, parent):
    tensors, dense = experts(style)
    assert_holds(*index_of(stack(tensors, parent + ".{leaf}", fuses), hidden_size=256), dense)


@pytest.mark.parametrize(
    "names",
    [
        {r"experts\.gate_up_proj\.": "experts.w13_", r"experts\.down_proj\.": "experts.w2_"},
        {"experts": "experts.routed_experts", "gate_up_proj": "w13", "down_proj": "w2"},
    ],
)
def test_stacks_under_the_names_of_vllms_parameters(names):
    tensors, dense = experts("modelopt")
    tensors = stack(tensors, "{parent}.experts.{leaf}", fuses=True)
    for old, new in names.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    assert_holds(*index_of(tensors), dense)


def test_inklings_stacks_interleave_gate_and_up():
    tensors, dense = {}, {}
    for name, leaves in ("w13_weight", ["gate_proj", "up_proj"]), ("w2_weight", ["down_proj"]):
        stored, values = encode("", torch.randn(3 * 64, 32), "modelopt")
        kinds = {
            "": stored[".weight"].view(3, 64, 16),
            ".scale": stored[".weight_scale"].view(3, 64, 2),
            ".scale2": stored[".weight_scale_2"].repeat(3),
            ".input_amax": torch.ones(1),
            ".original_shape": torch.tensor([3, 64, 32]),
        }
        tensors |= {f"{MOE}.experts.{name}{kind}": tensor for kind, tensor in kinds.items()}
        for expert, matrix in enumerate(values.chunk(3)):
            for at, leaf in enumerate(leaves):
                dense[f"{MOE}.experts.{expert}.{leaf}"] = matrix[at :: len(leaves)]
    assert_holds(*index_of(tensors, model_type="inkling_text"), dense)


@pytest.mark.parametrize("style", [*NVFP4, "fp8 by row"])
def test_a_single_expert_with_gate_and_up_in_one_matrix(style):
    tensors, dense = {}, {}
    for expert in f"{MOE}.experts.0", f"{MOE}.experts.1":
        stored, both = encode(f"{expert}.gate_up_proj", torch.randn(64, 32), style)
        dense[f"{expert}.gate_proj"], dense[f"{expert}.up_proj"] = both.chunk(2)
        down, dense[f"{expert}.down_proj"] = encode(f"{expert}.down_proj", both[:32], style)
        tensors |= stored | down
    assert_holds(*index_of(tensors), dense)


def test_an_fp8_stack_with_a_scale_for_each_gate_and_each_up():
    """Its two scales an expert would also fit blocks of 128 rows."""
    ones = {"gate_up_proj": torch.ones(3, 192, 64), "down_proj": torch.ones(3, 64, 96)}
    tensors = {f"{MOE}.experts.{leaf}.weight": x.to(E4M3) for leaf, x in ones.items()}
    tensors[f"{MOE}.experts.gate_up_proj.weight_scale"] = torch.arange(1.0, 7).view(3, 2)
    tensors[f"{MOE}.experts.down_proj.weight_scale"] = torch.ones(3)
    index, _ = index_of(tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    found = index.layers[f"{MOE}.experts.gate_up_proj"].dequantize(lambda n, e: tensors[n][e], 1)
    assert found[:, 0].tolist() == [3] * 96 + [4] * 96


def test_a_stack_whose_gates_and_ups_share_a_tile_is_refused():
    shapes = {"gate_up_proj": (2, 192, 128), "down_proj": (2, 128, 96)}
    tensors = {f"{MOE}.experts.{n}": torch.ones(shape).to(E4M3) for n, shape in shapes.items()}
    tensors[f"{MOE}.experts.gate_up_proj_scale_inv"] = torch.ones(2, 2, 1)
    tensors[f"{MOE}.experts.down_proj_scale_inv"] = torch.ones(2, 1, 1)
    with pytest.raises(NVFP4Error, match="gate_up_proj has scales that its gates and ups share"):
        index_of(tensors, MODELOPT | {"weight_block_size": [128, 128]})[0].check()


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{LAYER}.pre_quant_scale", torch.ones(32)),
        (f"{LAYER}.low_rank", torch.ones(8, 2)),
        (f"{LAYER}.weight_scale_inv", ONE),
        (f"{LAYER}.input_scale", torch.ones(2)),
        (f"{LAYER}.bias", torch.ones(7)),
        ("fc.weight", torch.ones(4, 4).to(E4M3)),
        ("fc.weight", torch.ones(4, 8, dtype=torch.uint8)),
        ("fc.weight", torch.ones(4, 4, dtype=torch.int32)),
        ("fc.weight_scale", ONE),
        ("fc.qweight", torch.ones(4, 4, dtype=torch.int32)),
        ("norm.weight", torch.ones(4).to(E4M3)),
        ("layers.0.table", torch.ones(4, 4).to(E4M3)),
        ("layers.0.bank.fc1.weight", torch.ones(2, 4, 8, dtype=torch.uint8)),
        (f"{ATTENTION}.k_proj.k_bias", torch.ones(4)),
        (f"{ATTENTION}.k_scale", torch.ones(2)),
    ],
)
def test_a_tensor_that_nothing_accounts_for_is_named(name, tensor):
    with pytest.raises(NVFP4Error, match=re.escape(name)):
        index_of(nvfp4() | {name: tensor})[0].check()


def test_a_models_own_scales_and_buffers_are_plain():
    plain = {"router.scale": ONE, "norm.weight": ONE, "norm.scale": ONE, "hc_attn_scale": ONE}
    plain |= {"attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8), "d2t": torch.arange(4)}
    index, _ = index_of(nvfp4() | plain)
    assert (index.faults, set(index.plain)) == ({}, plain.keys())


def test_our_own_format_holds_only_its_own_layers():
    for style in "fp8", "compressed-tensors":
        assert LAYER in index_of(encode(LAYER, torch.randn(8, 32), style)[0], OURS)[0].faults


def test_attention_scales_under_each_name():
    ours = {"q": "q_scale", "k": "k_proj.k_scale", "v": "v_proj.v_scale", "p": "prob_scale"}
    for stored, kinds in {
        "q_scale": "q",
        "q_proj.q_scale": "q",
        "prob_output_scale": "p",
        "kv_scale": "kv",
        "qkv_proj.k_scale": "k",
        "v_proj.output_scale": "v",
        "k_fake_quantizer.qscale_act": "k",
    }.items():
        name = f"{ATTENTION}.{stored}"
        index, _ = index_of(nvfp4(f"{ATTENTION}.v_proj") | {name: torch.ones(4, 1, 1)})
        assert not index.faults
        assert index.attention_scales == {f"{ATTENTION}.{ours[kind]}": name for kind in kinds}


@pytest.mark.parametrize(("kind", "heads"), [("q", 8), ("k", 2)])
def test_a_flat_list_of_scales_must_count_the_heads(kind, heads):
    config = {"num_attention_heads": 8, "num_key_value_heads": 2}
    for count in 2, 8:
        name = f"{ATTENTION}.{kind}_scale"
        index, _ = index_of(nvfp4() | {name: torch.ones(count)}, **config)
        assert (name in index.faults) == (count != heads)


def test_only_an_expert_may_lack_the_input_scale_that_its_peers_have():
    tensors = experts("modelopt")[0]
    assert {layer.scheme for layer in index_of(tensors | nvfp4())[0].layers.values()} == {W4A16}
    tensors[f"{MOE}.experts.1.up_proj.input_scale"] = ONE
    index, _ = index_of(tensors)
    assert (index.faults, {layer.scheme for layer in index.layers.values()}) == ({}, {W4A4})
    assert f"{LAYER}.input_scale is missing" in str(index_of(tensors | nvfp4())[0].faults[LAYER])


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.builds(
            "{}{}".format,
            st.sampled_from(["fc", "m.experts.down_proj", "m.experts.gate_up_proj", "m.moe.w1"]),
            st.sampled_from(["", *ENDINGS.split()]),
        ),
        st.builds(
            Spec,
            st.sampled_from([torch.uint8, E4M3, torch.float32, torch.uint32]),
            st.lists(st.sampled_from([0, 1, 2, 8, 16]), max_size=4).map(tuple),
        ),
    ),
    st.sampled_from([*CONFIGS, MODELOPT, OURS]),
    st.sampled_from(["llama", "gpt_oss"]),
)
def test_any_tensors_are_accounted_for_once_or_refused(specs, quantization, kind):
    index = Index({"model_type": kind}, describe(quantization), specs)
    parts = [name for layer in index.layers.values() for name in layer.parts if name]
    listed = [*parts, *index.plain, *index.unused, *set(index.attention_scales.values())]
    assert index.faults or sorted(listed) == sorted(index.specs)
    for name in index.plain if index.is_nvfp4 else ():
        assert index.specs[name].dtype != E4M3


@given(st.integers(-40, 20), st.integers(0, 17), st.integers(1, 8))
def test_mxfp4_is_exact_while_its_scales_span_what_e4m3_holds(least, span, codes):
    scales = 2.0 ** torch.randint(least, least + span + 1, (6, 3)).repeat_interleave(32, 1)
    matrix = E2M1[torch.randint(codes, (6, 96)) + 8 * torch.randint(2, (6, 96))] * scales
    weight = recode(matrix, exact_global_scale(matrix.abs().max()))
    assert torch.equal(weight.dequantize(), matrix)


@pytest.mark.parametrize(
    "quantization, weight_only, expected",
    [
        (MODELOPT, None, None),
        (MODELOPT, "embed_tokens", None),
        (MODELOPT, f"{ATTENTION}.o_proj", "a16"),
        (MODELOPT | {"quant_algo": "W4A16_NVFP4"}, None, "a16"),
        (settings_of("ct_w4a16"), None, "a16"),
    ],
)
def test_one_weight_only_linear_keeps_activations_in_16_bits(quantization, weight_only, expected):
    tensors = nvfp4() | {f"{LAYER}.input_scale": ONE} | (nvfp4(weight_only) if weight_only else {})
    assert index_of(tensors, quantization)[0].activations == expected


@pytest.mark.parametrize("draft", ["mtp.layers.0.mlp.up_proj", "layers.1.mlp.up_proj"])
def test_a_weight_only_draft_head_does_not_unless_it_is_alone(draft):
    config = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    target = nvfp4() | {f"{LAYER}.input_scale": ONE}
    assert index_of(target | nvfp4(draft), **config)[0].activations is None
    assert index_of(nvfp4(draft), **config)[0].activations == "a16"


@pytest.mark.parametrize("setting", [None, "a16", "fp8"])
def test_our_own_config_states_the_default_activations(setting):
    assert index_of(nvfp4(), OURS | {"activations": setting})[0].activations == setting
