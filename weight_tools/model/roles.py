"""What each matrix of a checkpoint is, judged without running the model's code.

A file does not say whether a matrix is a linear layer, an embedding or a transposed Conv1D. So a
matrix is quantized only under a name known to be a linear's. Anything else keeps its precision and
is reported: an unknown name costs space, never correctness.
"""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any

from nvfp4_linear.checkpoint.names import CONV1D_NAMES, is_head_or_router, is_tower
from weight_tools.model.settings import model_type
from weight_tools.storage.header import Spec


class Role(StrEnum):
    """The values are shown to the user."""

    LINEAR = "linear layers"
    EMBEDDING = "embeddings"
    HEAD_OR_ROUTER = "output heads and routers"
    TOWER = "vision and audio layers"
    CONV1D = "Conv1D layers"
    FUSED_EXPERTS = "experts fused into 3-D tensors"
    UNKNOWN = "matrices not known to be linear layers"


_LINEAR_NAMES = (
    # attention
    "q_proj k_proj v_proj o_proj g_proj qkv_proj out_proj query key value query_key_value dense "
    "wq wk wv wo wqkv Wqkv Wo W_pack q k v o q_lin k_lin v_lin out_lin "
    # latent attention, linear attention and state-space mixers
    "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj in_proj in_proj_qkv in_proj_qkvz in_proj_z "
    # feed-forward
    "gate_proj up_proj down_proj gate_up_proj dense_h_to_4h dense_4h_to_h fc1 fc2 fc_in fc_out "
    "w1 w2 w3 Wi wi wi_0 wi_1 lin1 lin2 c_fc_0 c_fc_1 input_linear output_linear"
)
_LINEARS = frozenset(_LINEAR_NAMES.split())
_TYPES_WITH_CONV1D = ("btlm", "decision_transformer", "gpt2", "imagegpt", "jais", "openai-gpt")
_TYPES_WITHOUT_CONV1D = ("exaone", "gpt_bigcode", "gpt_neo", "qwen", "starcoder2")

_EMBEDDING = re.compile(r"embed_tokens|embed_positions|embed_in|\w*embeddings?|wte|wpe|shared")
_EXPERTS = re.compile(r"experts|moe\.|(input|output)_linear")
_HAS_LM_HEAD = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")


def in_block_order(names: Iterable[str]) -> list[str]:
    """Sorted, with block 2 before block 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(9), name), name))


def find_roles(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Role]:
    """The role of each layer that holds a matrix, in the order of the blocks."""
    roles, kind = {}, model_type(config)
    for name in in_block_order(specs):
        dtype, shape = specs[name]
        is_scale = name.endswith("weight_scale")
        if dtype.is_floating_point and not is_scale and (role := role_of(name, len(shape), kind)):
            roles[layer_name(name)] = role
    has_head = any(layer.endswith(("lm_head", "embed_out")) or layer == "output" for layer in roles)
    if not has_head and _HAS_LM_HEAD.search(str(config.get("architectures"))):
        roles["lm_head"] = Role.HEAD_OR_ROUTER  # tied to the embeddings, so not in the files
    return roles


def by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """From each layer's reason to be left alone, to each reason's layers."""
    layers: dict[str, list[str]] = {}
    for layer, reason in reasons.items():
        layers.setdefault(str(reason), []).append(layer)
    return layers


def layer_name(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def role_of(tensor: str, ndim: int, kind: str) -> Role | None:
    """In a model of type `kind`. None for norms, biases, convolutions and buffers."""
    if ndim == 3 and _EXPERTS.search(tensor):
        return Role.FUSED_EXPERTS
    if ndim != 2 or tensor.endswith("bias"):
        return None
    layer = layer_name(tensor)
    *parents, leaf = layer.split(".")
    if is_head_or_router(layer):
        return Role.HEAD_OR_ROUTER
    if is_tower(layer):
        return Role.TOWER
    if _EMBEDDING.fullmatch(leaf):
        return Role.EMBEDDING
    if layer == tensor or not any(part.isdigit() for part in parents):
        return Role.UNKNOWN  # a bare parameter, or outside the numbered blocks
    if leaf in CONV1D_NAMES and kind in _TYPES_WITH_CONV1D:
        return Role.CONV1D
    if leaf in CONV1D_NAMES:
        return Role.LINEAR if kind in _TYPES_WITHOUT_CONV1D else Role.UNKNOWN
    return Role.LINEAR if leaf in _LINEARS else Role.UNKNOWN
