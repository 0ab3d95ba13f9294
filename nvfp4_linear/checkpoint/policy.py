"""What gets quantized, and the reason for each layer that is spared.

`quantize_model`, quantizing at load and `weight_tools quantize` spare the same linears. The last
has only a file, which does not say whether a matrix is a linear, an embedding or a Conv1D. So it
also spares any name that is not known to be a linear's: that costs space, never correctness.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Any

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.names import IgnoreRule, in_block_order, layer_name
from nvfp4_linear.checkpoint.settings import model_type, setting

IGNORED = "matched by --ignore"


class Role(StrEnum):
    """The values are shown to the user."""

    LINEAR = "linear layers"
    EMBEDDING = "embeddings"
    HEAD_OR_ROUTER = "output heads and routers"
    TOWER = "vision and audio layers"
    STEERING = "small layers that steer a recurrence or a whole stack"
    FUSED_WITH_STEERING = "layers that run as one matrix with a recurrence's decay"
    SHARED = "layers that several blocks share"
    READ_DIRECTLY = "layers whose weight the model reads itself"
    DRAFT_INPUT = "the inputs of draft heads"
    ADAPTER = "adapters"
    CONV1D = "Conv1D layers"
    FUSED_EXPERTS = "experts fused into 3-D tensors"
    UNKNOWN = "matrices not known to be linear layers"


# GPT-2 and its kin hold these as [in, out]. A few families kept the names for true linears.
CONV1D_NAMES = frozenset({"c_attn", "q_attn", "c_proj", "c_fc"})
_HEADS = frozenset({"lm_head", "embed_out", "output_layer", "score", "classifier"})
# An indexer routes attention.
_ROUTERS = frozenset({"router", "shared_expert_gate", "text_experts_gate", "indexer"})
_ROUTER_PARENTS = frozenset({"mlp", "moe", "block_sparse_moe", "feed_forward", "ffn", "mixer"})
_TOWER = re.compile(
    r"vision|visual|image|video|audio|speech|vqmodel|projector|connector|merger|resampler|qformer"
    r"|perceiver|perception|timestamp|whisper_encoder|sound_|2wav\."
    r"|(^|\.)(vpm|vit|apm|mlp1|(vit|sam|qwen2)_model)\."
    r"|(^|\.)encoder\.layers\.\d+\.ff[12]\."  # a conformer's
)
# Each is a sliver of the weights, and its errors compound over the tokens or over the blocks.
_STEERING = re.compile(
    r"(^|\.)(in_proj_(ba|a|b)|[fio]gate_preact"  # decays and step sizes
    r"|(linear_attn|self_attn|forget_gate|mixer|mamba)\.([abfx]|dt|[fg]_[ab])_proj"
    r"|(per_layer_|altup|laurel)[\w.]*)$"  # Gemma 3n's and Gemma 4's side streams
)
_DECAY = re.compile(r"(.+?)(?:\.forget_gate)?\.f_a_proj")
DRAFT_HEAD = r"(^|\.)mtp[._]"
_DRAFT_INPUT = re.compile(r"(^|\.)(mtp\.fc\w*|eh_proj)$")  # all that a draft learns of its target
_SHARED = re.compile(r"(^|\.)shared_transf(ormer)?\.")  # Zamba's attention block
_READ_DIRECTLY = re.compile(r"\.(wo_a|o_a_proj|compressor\.\w+)$")  # in DeepSeek-V4
_ADAPTER = re.compile(r"(^|\.)(lora_[AB]|modules_to_save)\.")  # as PEFT names what it trains

_LINEAR_NAMES = (
    # attention
    "q_proj k_proj v_proj o_proj g_proj qkv_proj out_proj query key value query_key_value dense "
    "wq wk wv wo wqkv Wqkv Wo W_pack q k v o q_lin k_lin v_lin out_lin att_proj attn_out kv_proj "
    # latent attention, linear attention and state-space mixers
    "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj in_proj in_proj_qkv in_proj_qkvz in_proj_z "
    # feed-forward
    "gate_proj up_proj down_proj gate_up_proj dense_h_to_4h dense_4h_to_h fc1 fc2 fc_in fc_out "
    "w1 w2 w3 Wi wi wi_0 wi_1 lin1 lin2 c_fc_0 c_fc_1 input_linear output_linear ff_proj ff_out"
)
_LINEARS = frozenset(_LINEAR_NAMES.split())
_TYPES_WITH_CONV1D = ("btlm", "decision_transformer", "gpt2", "imagegpt", "jais", "openai-gpt")
_TYPES_WITHOUT_CONV1D = ("exaone", "gpt_bigcode", "gpt_neo", "qwen", "starcoder2")

_EMBEDDING = re.compile(
    r"embed_tokens|embed_positions|embed_in|\w*embeddings?|embed|wte|wpe|shared"
)
_EXPERTS = re.compile(r"experts|moe\.|(input|output)_linear")
_HAS_LM_HEAD = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")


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


def is_draft(config: Mapping[str, Any], layer: str) -> bool:
    """Whether this layer only proposes tokens. DeepSeek numbers such blocks on from the others."""
    block, count = re.search(r"\blayers\.(\d+)\.", layer), setting(config, "num_hidden_layers")
    is_beyond = block is not None and isinstance(count, int) and int(block[1]) >= count
    is_next = is_beyond and bool(setting(config, "num_nextn_predict_layers"))
    return (is_next and not is_tower(layer)) or re.search(DRAFT_HEAD, layer) is not None


def linear_role(layer: str) -> Role:
    """Of a layer that is known to be a linear. Any role but LINEAR is a reason to spare it."""
    if is_head_or_router(layer):
        return Role.HEAD_OR_ROUTER
    if _ADAPTER.search(layer):
        return Role.ADAPTER
    if is_tower(layer):
        return Role.TOWER
    if _STEERING.search(layer):
        return Role.STEERING
    if _SHARED.search(layer):
        return Role.SHARED
    if _READ_DIRECTLY.search(layer):
        return Role.READ_DIRECTLY
    return Role.DRAFT_INPUT if _DRAFT_INPUT.search(layer) else Role.LINEAR


def spared_linears(
    layers: Collection[str], ignore: Sequence[IgnoreRule], include: Sequence[IgnoreRule] = ()
) -> dict[str, str]:
    """The reason for each of a model's linears that is spared. `ignore` overrules `include`."""
    roles = _with_fused_steering({layer: linear_role(layer) for layer in layers})
    # A tower is spared for the sake of the model that it feeds. Alone, it is the model.
    quantized = Role.LINEAR if Role.LINEAR in roles.values() else Role.TOWER
    reasons = {}
    for layer, role in roles.items():
        if any(rule.matches(layer) for rule in ignore):
            reasons[layer] = IGNORED
        elif role != quantized and not any(rule.matches(layer) for rule in include):
            reasons[layer] = role.value
    return reasons


def find_roles(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Role]:
    """The role of each layer that holds a matrix, in the order of the blocks."""
    roles, kind = {}, model_type(config)
    for name in in_block_order(specs):
        dtype, shape = specs[name]
        if dtype.is_floating_point and (role := role_of(name, len(shape), kind)):
            roles[layer_name(name)] = role
    has_head = any(layer.endswith(("lm_head", "embed_out")) or layer == "output" for layer in roles)
    if not has_head and _HAS_LM_HEAD.search(str(config.get("architectures"))):
        roles["lm_head"] = Role.HEAD_OR_ROUTER  # tied to the embeddings, so not in the files
    return _with_fused_steering(roles)


def _with_fused_steering(roles: dict[str, Role]) -> dict[str, Role]:
    """vLLM runs the inputs of Kimi's delta attention as one matrix with its decay's `f_a_proj`."""
    attentions = (match[1] for match in map(_DECAY.fullmatch, roles) if match)
    fused = (f"{attention}.{letter}_proj" for attention in attentions for letter in "qkvg")
    return roles | {layer: Role.FUSED_WITH_STEERING for layer in fused if layer in roles}


def by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """From each layer's reason to be left alone, to each reason's layers."""
    layers: dict[str, list[str]] = {}
    for layer, reason in reasons.items():
        layers.setdefault(str(reason), []).append(layer)
    return layers


def ignore_list(left_alone: Mapping[str, Role]) -> list[str]:
    """What a new config lists of the matrices that stay in floats."""
    return [layer for layer, role in left_alone.items() if role != Role.EMBEDDING]


def role_of(tensor: str, ndim: int, kind: str) -> Role | None:
    """In a model of type `kind`. None for norms, biases, convolutions and buffers."""
    if ndim == 3 and _EXPERTS.search(tensor):
        return Role.FUSED_EXPERTS
    if ndim != 2 or tensor.endswith("bias"):
        return None
    layer = layer_name(tensor)
    *parents, leaf = layer.split(".")
    role = linear_role(layer)
    if _EMBEDDING.fullmatch(leaf) and role not in (Role.HEAD_OR_ROUTER, Role.TOWER):
        return Role.EMBEDDING
    if role != Role.LINEAR:
        return role
    if layer == tensor or not any(part.isdigit() for part in parents):
        return Role.UNKNOWN  # a bare parameter, or outside the numbered blocks
    if leaf in CONV1D_NAMES and kind in _TYPES_WITH_CONV1D:
        return Role.CONV1D
    if leaf in CONV1D_NAMES:
        return Role.LINEAR if kind in _TYPES_WITHOUT_CONV1D else Role.UNKNOWN
    return Role.LINEAR if leaf in _LINEARS else Role.UNKNOWN
