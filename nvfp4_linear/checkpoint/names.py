"""What a layer's dotted name tells: whether it is left alone, and what it is fused with."""

import fnmatch
import itertools
import re
from collections.abc import Iterable

from nvfp4_linear.errors import NVFP4Error

# Sibling layers that engines run as one matrix, and that therefore share a global scale.
FUSED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
# GPT-2 and its kin hold these as [in, out]. A few families kept the names for true linears.
CONV1D_NAMES = frozenset({"c_attn", "q_attn", "c_proj", "c_fc"})
_HEADS = frozenset({"lm_head", "embed_out", "output_layer", "score", "classifier"})
_ROUTERS = frozenset({"router", "shared_expert_gate", "indexer"})  # an indexer routes attention
_ROUTER_PARENTS = frozenset({"mlp", "moe", "block_sparse_moe", "feed_forward", "ffn", "mixer"})
_TOWER = re.compile(
    r"vision|visual|image|video|audio|speech|vqmodel|projector|connector|merger|resampler|qformer"
    r"|perceiver|(^|\.)(vpm|vit|apm|mlp1)\."
)
# Prefixes of a multimodal model's language model: as transformers builds it, and in older files.
_BUILT_PREFIX, _FILE_PREFIXES = "model.language_model.", ("language_model.model.", "model.")


def spellings(layer: str) -> list[str]:
    """`layer`, and any other name under which a config may list it."""
    if layer.startswith(_BUILT_PREFIX):
        return [layer, *(prefix + layer.removeprefix(_BUILT_PREFIX) for prefix in _FILE_PREFIXES)]
    if layer == "language_model.lm_head":
        return [layer, "lm_head"]
    prefix = next(filter(layer.startswith, _FILE_PREFIXES), None)
    return [layer, _BUILT_PREFIX + layer.removeprefix(prefix)] if prefix else [layer]


def fused_group(layer: str) -> str:
    """A key that is equal for layers that share a global scale."""
    parent, dot, leaf = layer.rpartition(".")
    first = next((siblings[0] for siblings in FUSED_SIBLINGS if leaf in siblings), leaf)
    return parent + dot + first


def is_head_or_router(layer: str) -> bool:
    """Whether this linear is an output head or an expert router, which are never quantized."""
    parts = layer.split(".")
    if layer in ("output", "head") or not (_HEADS | _ROUTERS).isdisjoint(parts):
        return True
    pairs = itertools.pairwise(parts)
    return any(parent in _ROUTER_PARENTS and child == "gate" for parent, child in pairs)


def is_tower(layer: str) -> bool:
    """Whether this layer is part of a vision or audio encoder, or of its link to the text."""
    return _TOWER.search(layer) is not None


class IgnoreRule:
    """A user's pattern for layers to leave alone.

    A name or glob matches any run of whole dotted parts, so `down_proj`, `layers.0` and
    `layers.*.mlp` all work. After `re:` comes a regular expression, matched from the name's start.
    """

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        if pattern.startswith("re:"):
            expression = pattern.removeprefix("re:")
        else:
            expression = r"(?:.*\.)?" + fnmatch.translate(pattern + ".*")
        try:
            self._expression = re.compile(expression)
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise NVFP4Error(
                f"The ignore pattern {pattern!r} is not a valid regular expression: {error}. "
                "Correct it, or drop 're:' to use a name or glob."
            ) from None

    def matches(self, layer: str) -> bool:
        subject = layer if self.pattern.startswith("re:") else layer + "."
        return self._expression.match(subject) is not None


def ignore_rules(patterns: str | Iterable[str]) -> list[IgnoreRule]:
    return [IgnoreRule(text) for text in ([patterns] if isinstance(patterns, str) else patterns)]
