"""Find the tensors that a checkpoint lacks outside its quantized layers: norms, embeddings, heads.

vLLM checks this for unquantized models only, and transformers only warns. So the index is compared
with the model as transformers defines it.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.errors import NVFP4Error

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_LISTED = 8  # missing tensors, in a refusal
_ANY_EXPERT = "*"  # transformers stacks single experts, so they are checked as they load


def missing_tensors(index: Index, model: "PreTrainedModel") -> list[str] | None:
    """The model's parameters that the checkpoint lacks, or None if that cannot be told."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    known = model.state_dict()
    renamings = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightRenaming)]
    stored, mixtures = set(), []
    for name in set(map(_without_expert, index.as_floats)):
        probe = name.replace(_ANY_EXPERT, "down_proj")
        if probe not in known:
            probe = rename_source_key(probe, renamings, [], model.base_model_prefix, known)[0]
        if name.endswith(_ANY_EXPERT):
            mixtures.append(probe.removesuffix("down_proj"))
        elif probe not in known and not name.endswith(".inv_freq"):
            return None  # what looks missing may be there under an older name
        stored.add(probe)
    if not all(any(name.startswith(mixture) for name in known) for mixture in mixtures):
        return None
    tied = model.all_tied_weights_keys  # a tied tensor may be stored under either name
    stored |= {*tied, *(first for second, first in tied.items() if second in stored)}
    optional = model._keys_to_ignore_on_load_missing or ()
    return [
        name
        for name, _ in model.named_parameters()
        if name not in stored
        and not name.startswith(tuple(mixtures))
        and not any(re.search(pattern, name) for pattern in optional)
    ]


def lacking(names: Sequence[str]) -> NVFP4Error:
    """The refusal of a checkpoint without these tensors."""
    more = f" and {len(names) - _LISTED} more tensors" if len(names) > _LISTED else ""
    return NVFP4Error(f"The checkpoint lacks {', '.join(names[:_LISTED])}{more}. {REMEDY}")


def _without_expert(tensor: str) -> str:
    expert = expert_of(tensor.rpartition(".")[0])
    return f"{expert.mixture}.{_ANY_EXPERT}" if expert else tensor
