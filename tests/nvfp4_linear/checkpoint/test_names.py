import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.names import IgnoreRule, fused_group, ignore_rules
from nvfp4_linear.checkpoint.policy import is_head_or_router

LAYER = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    "pattern", [LAYER, "down_proj", "layers.1", "layers.*.mlp", "*_proj", r"re:.*\.[01]\.mlp"]
)
def test_patterns_that_match(pattern):
    assert IgnoreRule(pattern).matches(LAYER)


@pytest.mark.parametrize("pattern", ["", "down", "proj", "layers.10", "model.mlp", "re:layers"])
def test_patterns_that_do_not(pattern):
    assert not IgnoreRule(pattern).matches(LAYER)


def test_a_block_number_is_not_a_prefix():
    assert not IgnoreRule("layers.1").matches("model.layers.11.mlp.down_proj")


def test_a_lone_string_is_one_pattern():
    assert [rule.pattern for rule in ignore_rules("lm_head")] == ["lm_head"]


@pytest.mark.parametrize("pattern", ["re:(", "re:*", "re:a{99999999999999999999}", "re:(?a)(?u)"])
def test_an_invalid_expression_is_refused(pattern):
    with pytest.raises(NVFP4Error, match="not a valid regular expression"):
        IgnoreRule(pattern)


@given(st.text("ab.()+^$\\|{}", min_size=1))
def test_a_plain_name_matches_itself(name):
    assert IgnoreRule(name).matches(name)


ATOMS = ["model", "layers", r"\.", ".", r"\d", r"\w", "[a-m]", "[^.]", "_proj", "$", r"\b"]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}{}", "{}|{}", "({})*{}", "(?:{})+?{}", "({}){{1,2}}{}", "(?!{}){}"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(EXPRESSIONS, st.sampled_from(["model.1", "layers.12", "up_proj"]))
def test_an_expression_means_what_it_does_to_re(expression, layer):
    assert IgnoreRule(f"re:{expression}").matches(layer) == bool(re.match(expression, layer))


@pytest.mark.parametrize(
    "pattern", ["a" * 250_000, "(a{999}){999}", "(" * 30 + "a" + "b)+" * 30], ids=len
)
def test_an_expression_too_large_to_compile_is_refused(pattern):
    with pytest.raises(NVFP4Error, match="the limit of 250,000 characters"):
        IgnoreRule(f"re:{pattern}")


def test_only_fused_siblings_share_a_group():
    names = ["0.q_proj", "0.k_proj", "0.v_proj", "0.gate_proj", "0.up_proj", "0.o_proj", "1.q_proj"]
    groups = list(map(fused_group, names))
    assert [groups.index(group) for group in groups] == [0, 0, 0, 3, 3, 5, 6]


@pytest.mark.parametrize(
    "layer",
    [
        "lm_head",
        "language_model.lm_head",
        "output",
        "layers.0.mlp.gate",
        "layers.0.mlp.gate.wg",
        "layers.0.block_sparse_moe.router.layer",
        "layers.0.mlp.shared_expert_gate",
        "layers.0.self_attn.indexer.wk",
    ],
)
def test_heads_and_routers(layer):
    assert is_head_or_router(layer)


@pytest.mark.parametrize("layer", ["layers.0.mlp.gate_proj", "layer.0.output.dense", "0.mlp.w1"])
def test_their_lookalikes(layer):
    assert not is_head_or_router(layer)


@settings(max_examples=300)
@given(st.sampled_from(["", "re:"]), st.text("a1.*?[]!^-(){}+|\\<P=#,\0é", max_size=12))
def test_any_pattern_is_used_or_refused_with_our_own_error(kind, text):
    try:
        assert IgnoreRule(kind + text).matches(LAYER) in (True, False)
    except NVFP4Error as error:
        assert repr(kind + text) in str(error)
