"""Compare a checkpoint's tensors with those of the model that its config describes.

transformers builds that model, without weights and only from its own classes.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weight_tools.folder.header import Spec
from weight_tools.model.original import Original
from weight_tools.model.settings import setting, unquantized

Shapes = dict[str, tuple[int, ...]]


class UnknownArchitecture(Exception):
    """The comparison cannot be made. The message says why."""


def mismatches(
    config: Mapping[str, Any], stored: Mapping[str, tuple[int, ...] | None]
) -> Iterator[tuple[str, str]]:
    """Each tensor that is missing or has the wrong shape, and what is wrong with it.

    `stored` has each quantized layer as a weight [out, in]; None stands for an unknown shape.
    """
    blocks = setting(config, "num_hidden_layers", "n_layer")
    if isinstance(blocks, int) and blocks > len(stored):  # building so many could take hours
        yield "config.json", f"gives {blocks} blocks, but there are only {len(stored)} tensors"
        return
    model = _empty_model(config)
    expected = max(_namings(config, model, stored), key=lambda names: len(names.keys() & stored))
    if 2 * len(expected.keys() & stored) < len(stored):
        raise UnknownArchitecture("transformers gives most of them other names")
    optional = _optional_patterns(model, stored)
    for name, shape in expected.items():
        if name not in stored and not any(re.search(pattern, name) for pattern in optional):
            yield name, f"is missing; the model needs it, shaped {list(shape)}"
        elif (found := stored.get(name)) not in (None, shape):
            yield name, f"is shaped {list(found or ())}, but the config makes it {list(shape)}"


def _empty_model(config: Mapping[str, Any]) -> Any:
    try:
        import transformers
    except ImportError:
        raise UnknownArchitecture("transformers is not installed") from None
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model_class = getattr(transformers, config["architectures"][0])
            return model_class(model_class.config_class.from_dict(unquantized(config)))
    except Exception:  # any config may come here, and transformers has no one error for a bad one
        name = config.get("architectures")
        raise UnknownArchitecture(f"transformers cannot build {name} from this config") from None


def _namings(config: Mapping[str, Any], model: Any, stored: Mapping[str, Any]) -> Iterator[Shapes]:
    """The model's tensors under each set of names that transformers would load them from."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    for name in model.all_tied_weights_keys:
        state.pop(name, None)
    for tensors in (state, revert_weight_conversion(model, dict(state))):
        for prefix in ("", f"{model.base_model_prefix}."):
            specs = {name.removeprefix(prefix): Spec.of(t) for name, t in tensors.items()}
            yield _as_stored(Original(config, specs), stored)


def _as_stored(model: Original, stored: Mapping[str, Any]) -> Shapes:
    """Split the experts that the checkpoint has split."""
    parts: dict[str, Shapes] = defaultdict(dict)
    for name, view in model.views.items():
        if view.expert is not None and view.tensor not in stored:
            parts[view.tensor][name] = model.shape(name)
    shapes: Shapes = {}
    for name, spec in model.specs.items():
        shapes |= parts.get(name, {name: spec.shape})
    return shapes


def _optional_patterns(model: Any, stored: Mapping[str, Any]) -> list[str]:
    """What transformers does not mind missing, and tied tensors stored under their other name."""
    tied = [
        f"^{re.escape(first)}$" for n, first in model.all_tied_weights_keys.items() if n in stored
    ]
    return [*(model._keys_to_ignore_on_load_missing or ()), *tied]
