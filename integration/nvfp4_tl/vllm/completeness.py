"""Find the tensors that a checkpoint lacks outside our layers: norms, embeddings and heads.

vLLM checks this for unquantized models only, and shows a plugin no layers but those it may
quantize. So the checkpoint's headers are compared with the model as transformers defines it.
"""

import copy
import re
from collections.abc import Collection

import torch
import transformers
from transformers import PreTrainedConfig

from nvfp4_linear.checkpoint.formats import FORMATS
from nvfp4_tl.vllm import logger

# Tensors that transformers does not know, yet that do not suggest another naming scheme.
_EXTRAS = (
    *(f".{kind}" for form in FORMATS.values() for kind in form.names[1:]),
    *(".q_scale", ".k_scale", ".v_scale", ".inv_freq"),
)
# transformers fuses single experts, so they are checked as they load, not here.
_SINGLE, _ANY_SINGLE = re.compile(r"\.experts\.\d+\..*"), ".experts.*"
_EXPERTS = re.compile(r".*\.experts\.(?=\*$)")


def missing_tensors(stored: Collection[str], hf_config: PreTrainedConfig) -> list[str] | None:
    """The model's parameters that are not among `stored`, or None if that cannot be told."""
    if not stored or (model := _empty_model(hf_config)) is None:
        return None
    known = model.state_dict()
    stored = _model_names(stored, model)
    if any(name not in known and not _is_extra(name) for name in stored):
        return None  # what looks missing may be there under an older name
    mixtures = tuple({match[0] for name in stored if (match := _EXPERTS.match(name))})
    optional = model._keys_to_ignore_on_load_missing or ()
    return [
        name
        for name, _ in model.named_parameters()
        if name not in stored
        and not name.startswith(mixtures)
        and name not in model.all_tied_weights_keys
        and not any(re.search(pattern, name) for pattern in optional)
    ]


def _model_names(stored: Collection[str], model: "transformers.PreTrainedModel") -> set[str]:
    """As transformers renames them on loading. Each mixture's single experts become one name."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    known = model.state_dict()
    renamings = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightRenaming)]
    names = {_SINGLE.sub(_ANY_SINGLE, n).replace(".weight_packed", ".weight") for n in stored}
    return {name if name in known else rename_source_key(name, renamings, [])[0] for name in names}


def _is_extra(name: str) -> bool:
    return name.endswith((*_EXTRAS, _ANY_SINGLE))


def _empty_model(hf_config: PreTrainedConfig) -> "transformers.PreTrainedModel | None":
    try:
        with torch.device("meta"):
            return getattr(transformers, hf_config.architectures[0])(copy.deepcopy(hf_config))
    except Exception:  # vLLM serves models, and has config classes, that transformers lacks
        logger.debug("transformers cannot build %s", hf_config.architectures, exc_info=True)
        return None
