"""What a layer's dotted name tells: its other spellings, its siblings, the patterns it matches."""

import fnmatch
import re
from collections.abc import Iterable

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.expressions import PREFIX, Expressions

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
_TOKEN_TABLES = "embed_tokens", "embed_in", "wte", "word_embeddings", "tok_embeddings"
_ATTENTION_SCALE = re.compile(
    r"(.+?)\.(?:(?:\w+_proj\.)?(q|k|v|kv|prob)_scale"
    r"|([qkv])_proj\.output_scale|(prob)_output_scale"  # in vLLM's first FP8 checkpoints, and AMD's
    r"|(q|k|v|kv)_fake_quantizer\.qscale_act)"  # in Mistral's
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


def unit_of(layer: str) -> str:
    """A key that is equal for layers that engines run together, in one precision."""
    return expert.mixture if (expert := expert_of(layer)) else fused_group(layer)


def is_head(layer: str) -> bool:
    """Whether this is the layer that gives a language model's logits."""
    return layer == "output" or layer.rpartition(".")[2] in ("lm_head", "embed_out")


def is_token_table(layer: str) -> bool:
    """Whether these are the embeddings of a language model's tokens."""
    return layer.rpartition(".")[2] in _TOKEN_TABLES


def layer_name(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def in_block_order(names: Iterable[str]) -> list[str]:
    """Sorted, with block 2 before block 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(9), name), name))


def has_kv_cache(attention: str) -> bool:
    """Linear attention has a Q, a K and a V too, but keeps a state instead."""
    return not attention.endswith(".linear_attn")


def attention_scale_names(tensor: str) -> list[str]:
    """Our names for a scale of an attention's Q, K, V or probabilities. K and V may share one."""
    match = _ATTENTION_SCALE.fullmatch(tensor) if tensor.endswith(("_scale", "_act")) else None
    if not match:
        return []
    attention, kind = filter(None, match.groups())
    if kind in ("q", "prob"):
        return [f"{attention}.{kind}_scale"]
    return [f"{attention}.{letter}_proj.{letter}_scale" for letter in kind]


def is_kv_scale(ours: str) -> bool:
    """Whether this one of `attention_scale_names` is K's or V's."""
    return ours.endswith(("k_scale", "v_scale"))


class IgnoreRule:
    """A user's pattern for layers to leave alone.

    A name or glob matches any run of whole dotted parts, so `down_proj`, `layers.0` and
    `layers.*.mlp` all work. After `re:` comes a regular expression, matched from the name's start.
    """

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self._expression = Expressions([pattern]) if pattern.startswith(PREFIX) else None

    def matches(self, layer: str) -> bool:
        if self._expression:
            return self._expression.match(layer) is not None
        globs = f"{self.pattern}.*", f"*.{self.pattern}.*"
        return any(fnmatch.fnmatchcase(f"{layer}.", glob) for glob in globs)


def ignore_rules(patterns: str | Iterable[str]) -> list[IgnoreRule]:
    return [IgnoreRule(text) for text in ([patterns] if isinstance(patterns, str) else patterns)]
