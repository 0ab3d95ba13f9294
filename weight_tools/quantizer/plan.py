"""What will be quantized and what will be written, worked out from names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nvfp4_linear.checkpoint.config import CheckpointConfig
from nvfp4_linear.checkpoint.names import IgnoreRule, fused_group
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import padded_columns
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.folder.header import Spec
from weight_tools.quantizer.roles import Role, layer_name, role_of
from weight_tools.terminal import first_few

IGNORED = "matched by --ignore"
FUSED_WITH_IGNORED = "run as one matrix with an ignored layer"
EXPERTS_WARNING = "This is a mixture of experts, whose checkpoints this release cannot serve yet."

_HAS_LM_HEAD = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")


@dataclass(frozen=True)
class Plan:
    groups: list[list[str]]  # the layers to quantize; those in a group share a global scale
    copied: list[str]  # the tensors that stay as they are
    left_alone: dict[str, list[str]]  # the matrices among them, as layers, by reason
    outputs: dict[str, Spec]
    config: dict[str, Any]  # the new config.json
    warnings: list[str]


def make_plan(
    config: Mapping[str, Any], specs: Mapping[str, Spec], rules: Sequence[IgnoreRule]
) -> Plan:
    roles = _roles(config, specs)
    ignored = _ignored(roles, rules)
    ignored_groups = {fused_group(layer) for layer in ignored}
    groups, left_alone = defaultdict(list), defaultdict(list)
    for layer, role in roles.items():
        if role != Role.LINEAR:
            left_alone[role.value].append(layer)
        elif fused_group(layer) in ignored_groups:
            left_alone[IGNORED if layer in ignored else FUSED_WITH_IGNORED].append(layer)
        else:
            groups[fused_group(layer)].append(layer)
    if not groups:
        raise _nothing_to_quantize(left_alone)

    shapes = {layer: specs[f"{layer}.weight"].shape for group in groups.values() for layer in group}
    replaced = {f"{layer}.weight" for layer in shapes}
    copied = {name: spec for name, spec in specs.items() if name not in replaced}
    unquantized = (layer for layer in roles if layer not in shapes)
    settings = CheckpointConfig(
        ignore=[layer for layer in unquantized if roles[layer] != Role.EMBEDDING],
        in_features={layer: k for layer, (_, k) in shapes.items() if k != padded_columns(k)}
        or None,
    )
    return Plan(
        groups=list(groups.values()),
        copied=list(copied),
        left_alone=dict(left_alone),
        outputs=copied | _stored_specs(shapes),
        config={**config, "quantization_config": settings.to_json()},
        warnings=[EXPERTS_WARNING] if _has_experts(roles) else [],
    )


def _roles(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Role]:
    """The role of each layer that holds a matrix, in the order of the blocks."""
    roles = {}
    for name in sorted(specs, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        dtype, shape = specs[name]
        if dtype.is_floating_point and (
            role := role_of(name, len(shape), config.get("model_type"))
        ):
            roles[layer_name(name)] = role
    has_head = any(layer.endswith(("lm_head", "embed_out")) or layer == "output" for layer in roles)
    if not has_head and _HAS_LM_HEAD.search(str(config.get("architectures"))):
        roles["lm_head"] = Role.HEAD_OR_ROUTER  # tied to the embeddings, so not in the files
    return roles


def _ignored(roles: Mapping[str, Role], rules: Sequence[IgnoreRule]) -> set[str]:
    ignored = set()
    for rule in rules:
        if not (matched := set(filter(rule.matches, roles))):
            linears = [layer for layer, role in roles.items() if role == Role.LINEAR]
            raise NVFP4Error(
                f"--ignore {rule.pattern!r} matches no layer that holds a matrix. Correct or drop "
                f"it; the layers have names like {first_few(linears or list(roles), 2)}."
            )
        ignored |= matched
    return ignored


def _has_experts(roles: Mapping[str, Role]) -> bool:
    return Role.FUSED_EXPERTS in roles.values() or any(".experts." in layer for layer in roles)


def _stored_specs(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Spec]:
    return {
        f"{layer}.{name}": Spec(tensor.dtype, tuple(tensor.shape))
        for layer, (rows, columns) in shapes.items()
        for name, tensor in NVFP4Weight.zeros(rows, columns, "meta").to_stored().items()
    }


def _nothing_to_quantize(left_alone: Mapping[str, list[str]]) -> NVFP4Error:
    found = "; ".join(f"{reason} ({first_few(names, 1)})" for reason, names in left_alone.items())
    remedy = "Ignore fewer layers." if IGNORED in left_alone else "Serve this model as it is."
    return NVFP4Error(f"No layer can be quantized. Found: {found or 'no matrices'}. {remedy}")
