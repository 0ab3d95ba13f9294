"""What `--include` adds to the layers that the policy quantizes."""

from collections.abc import Sequence

from nvfp4_linear.checkpoint.names import (
    IgnoreRule,
    fused_group,
    is_head,
    is_token_table,
    layer_name,
)
from nvfp4_linear.checkpoint.policy import CONV1D_NAMES, Role
from nvfp4_linear.checkpoint.settings import setting
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.original import Original
from weight_tools.storage.reader import Listing, Reader

_TIED = "tie_word_embeddings"


def included_layers(
    model: Original, include: Sequence[IgnoreRule], ignore: Sequence[IgnoreRule]
) -> list[str]:
    """With those that run as one matrix with them. A tied head stands for the embeddings."""
    table = tied_table(model)
    holders = {layer: table if table and is_head(layer) else layer for layer in model.roles}
    spared = [layer for layer in model.roles if f"{layer}.weight" not in model.views]
    groups: set[str] = set()
    for rule in include:
        if not (matched := list(filter(rule.matches, spared))):
            raise NVFP4Error(
                f"--include {rule.pattern!r} matches no layer that would be left alone. Correct or "
                "drop it; --dry-run --json lists those layers."
            )
        if not (fit := [holders[n] for n in matched if not _objection(model, holders[n])]):
            raise NVFP4Error(
                f"--include {rule.pattern!r} matches {matched[0]}, which cannot be quantized: "
                f"{_objection(model, holders[matched[0]])}. Drop it."
            )
        groups.update(map(fused_group, fit))
    ignored = {holders[n] for n in spared if is_head(n) and any(r.matches(n) for r in ignore)}
    return [
        layer
        for layer in spared
        if fused_group(layer) in groups and holders[layer] == layer and layer not in ignored
    ]


def tied_heads(model: Original, quantized: Sequence[str], listing: Listing) -> set[str]:
    """The stored heads that repeat the embeddings, and are left out of the output.

    A .bin file names tied embeddings twice. Where they are quantized, any copy must go.
    """
    table = tied_table(model)
    if table in quantized:
        copies = {
            name for name in model.specs if name.endswith(".weight") and is_head(layer_name(name))
        }
        for name in copies:
            if isinstance(listing, Reader) and not model.read(listing, name).equal(
                model.read(listing, f"{table}.weight")
            ):
                raise NVFP4Error(
                    f"config.json ties {layer_name(name)} to {table}, but their values differ. "
                    "Set tie_word_embeddings to false there."
                )
        return copies
    if not model.config.get(_TIED, True):
        return set()
    return {name for name in listing.tied if layer_name(name).endswith("lm_head")}


def tied_table(model: Original) -> str | None:
    """The embeddings that are also the head."""
    is_absent = any(is_head(n) and f"{n}.weight" not in model.specs for n in model.roles)
    is_tied = is_absent or model.config.get(_TIED, setting(model.config, _TIED))  # outermost first
    return next(filter(is_token_table, model.roles), None) if is_tied else None


def _objection(model: Original, layer: str) -> str | None:
    role, leaf = model.roles[layer], layer.rpartition(".")[2]
    kinds = {name.rpartition(".")[2] for name in model.specs if name.rpartition(".")[0] == layer}
    if kinds - {"bias"} != {"weight"} or role in (Role.FUSED_EXPERTS, Role.ADAPTER):
        return "it is not the weight of a plain layer"
    if role == Role.HEAD_OR_ROUTER:
        return None if is_head(layer) else "engines keep routers and classifiers in floats"
    if (role == Role.EMBEDDING or "embed" in leaf) and not is_token_table(layer):
        return "of embeddings, engines read only the tokens' in NVFP4"
    return "it may be a Conv1D, which is stored transposed" if leaf in CONV1D_NAMES else None
