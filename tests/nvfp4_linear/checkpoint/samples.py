"""Checkpoints that ModelOpt and llm-compressor wrote, and damaged copies of their JSON."""

import copy
import json

from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.nvfp4_linear.support import DATA

OTHER_TOOLS = DATA / "other_tools"
ONLY_NVFP4 = ["modelopt_w4a4_kv", "modelopt_w4a16", "ct_w4a4_kv", "ct_w4a16"]
MIXED = ["modelopt_mixed", "ct_mixed"]
SAMPLES = ONLY_NVFP4 + MIXED

_WORDS = [
    "re:(",
    "re:.*",
    "[",
    "*",
    "..",
    "a/b",
    "\0",
    "\ud800",
    "x" * 300,
    "block",
    "FP8",
    "float",
]
_TEXT = st.text(max_size=8) | st.sampled_from(_WORDS)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=4,
)


def settings_of(sample):
    return json.loads((OTHER_TOOLS / sample / "config.json").read_text())["quantization_config"]


def dequantized_by_its_tool(sample):
    """The last four rows of each quantized weight."""
    tensors = load_file(OTHER_TOOLS / "dequantized.safetensors")
    return {k.partition("/")[2]: v for k, v in tensors.items() if k.startswith(f"{sample}/")}


def _slots(value):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from _slots(value[key])


@st.composite
def damaged(draw, documents):
    """One of `documents`, with one value at any depth dropped or replaced by any JSON."""
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    slots = list(_slots(document))
    parent, key = slots[draw(st.integers(0, len(slots) - 1))]
    if draw(st.integers(0, 4)):
        parent[key] = draw(JSON)
    else:
        del parent[key]
    return document
