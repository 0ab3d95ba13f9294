import pytest

from nvfp4_linear import NVFP4Error
from nvfp4_linear.checkpoint.config import CheckpointConfig

MINIMAL = {"quant_method": "nvfp4_tl", "format_version": 1, "ignore": ["lm_head"]}


@pytest.mark.parametrize(
    "extra",
    [{}, {"activations": "a16", "in_features": {"fc": 72}, "kv_cache_scheme": {"num_bits": 8}}],
)
def test_a_round_trip_changes_nothing(extra):
    assert CheckpointConfig.from_json(MINIMAL | extra).to_json() == MINIMAL | extra


def test_keys_of_other_tools_are_passed_over():
    assert CheckpointConfig.from_json(MINIMAL | {"producer": "x"}).to_json() == MINIMAL


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(NVFP4Error, match=r"format_version is 2.*Upgrade"):
        CheckpointConfig.from_json(MINIMAL | {"format_version": 2})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("format_version", None),
        ("format_version", True),
        ("format_version", "1"),
        ("quant_method", "awq"),
        ("ignore", "lm_head"),
        ("activations", "int8"),
        ("in_features", {"fc": 0}),
        ("in_features", {"fc": "72"}),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    with pytest.raises(NVFP4Error, match=f"quantization_config.{key}"):
        CheckpointConfig.from_json(MINIMAL | {key: value})
