"""The model that a config describes, and how a checkpoint's tensors differ from its own.

transformers builds that model, without weights and only from its own classes.
"""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from nvfp4_linear.checkpoint.experts import released_name
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.names import layer_name
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.checkpoint.settings import setting
from nvfp4_linear.checkpoint.strays import DROP_IT, STRAY, find_strays, passed_over
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from nvfp4_linear.model.key_mapping import KeyMapping
from weight_tools.model.original import Original
from weight_tools.model.settings import unquantized
from weight_tools.terminal import gist

Shapes = dict[str, tuple[int, ...]]
Stored = Mapping[str, tuple[int, ...] | None]  # a quantized layer counts as its float weight

SPARE_MODULES, MODULES_PER_TENSOR = 10_000, 10  # a usual model has one or two for each
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class Comparison:
    faults: dict[str, str] = field(default_factory=dict)  # what is wrong with each tensor
    warning: str | None = None
    is_fragment: bool = False  # half of the model or more is absent, perhaps on purpose
    may_be_renamed: bool = False  # what looks missing may be there under another engine's name

    @property
    def fatal(self) -> list[str]:
        """The faults that no engine bears. vLLM serves text without a model's towers."""
        return [] if self.may_be_renamed else [name for name in self.faults if not is_tower(name)]

    @property
    def strays(self) -> list[str]:
        return [name for name, fact in self.faults.items() if fact == STRAY]

    def message(self, name: str) -> str:
        return f"{name} {self.faults[name]}. {DROP_IT if self.faults[name] == STRAY else REMEDY}"


class OversizedError(NVFP4Error):
    """The config describes a far larger model than its files hold. Says what the config does."""


def empty_model(config: Mapping[str, Any], tensors: int, *, sdpa: bool = False) -> Any:
    """The unquantized float32 model on the meta device. An NVFP4Error holds only the reason.

    `tensors` is how many its files hold.
    """
    import transformers

    names = config.get("architectures")
    name = str(names[0] if names and isinstance(names, list) else names)
    model_class: Any = getattr(transformers, name, None)
    if not hasattr(model_class, "can_generate"):
        raise NVFP4Error(
            f"transformers {transformers.__version__} has no architecture {name}, and a model's "
            "own code is never used"
        )
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"), _bounded(tensors):
            # transformers writes an infinity as an object, and decodes that only from a file.
            settings = model_class.config_class._decode_special_floats(unquantized(config))
            return model_class._from_config(
                model_class.config_class.from_dict(settings),
                dtype=torch.float32,
                # Left to config.json, these two could name code on the hub.
                attn_implementation=None if sdpa else "eager",  # None: SDPA where a part has it
                experts_implementation="eager",
            )
    except OversizedError:
        raise
    except Exception as error:  # transformers has no one error for a bad config
        raise NVFP4Error(f"its config.json does not make a {name} ({gist(error)})") from None


@contextmanager
def _bounded(tensors: int) -> Iterator[None]:
    """Counts multiply, so a model within the limits on each could still take hours to build."""
    limit, built = SPARE_MODULES + MODULES_PER_TENSOR * tensors, itertools.count(1)

    def count(*_: object) -> None:
        if next(built) > limit:
            raise OversizedError(f"makes over {limit:,} modules, the limit for {tensors} tensors")

    with register_module_module_registration_hook(count):
        yield


def compare(config: Mapping[str, Any], stored: Stored) -> Comparison:
    """A tensor whose shape is None is taken to be present, and is not judged."""
    blocks = setting(config, "num_hidden_layers", "n_layer", "n_layers")
    if isinstance(blocks, int) and blocks > len(stored):
        return _oversized(f"gives {blocks} blocks to {len(stored)} tensors")
    if "architectures" not in config and (expected := _mistrals(config, stored)):
        return Comparison(_misfits(expected, stored), is_fragment=_is_fragment(expected, stored))
    stored = {_spelled(config, name): shape for name, shape in stored.items()}
    try:
        model = empty_model(config, len(stored))
        _refuse_spare_experts(model, stored)
        namings = list(_namings(config, model, stored))
    except OversizedError as reason:
        return _oversized(str(reason))
    except ImportError:
        return _not_compared("transformers 5 is not installed")
    except Exception:  # any config may come here, and transformers has no one error for a bad one
        return _not_compared(f"transformers cannot build {config.get('architectures') or 'it'}")
    expected = max(namings, key=lambda shapes: _agreement(shapes, stored))
    stored = _as_expected(model, stored, expected)
    if 2 * len(expected.keys() & stored) < len(stored):
        return _not_compared("transformers has other names for most of them")

    tied = model.all_tied_weights_keys  # a tied tensor may be stored under either name
    optional = [f"^{re.escape(first)}$" for second, first in tied.items() if second in stored]
    optional += model._keys_to_ignore_on_load_missing or ()
    faults = _misfits(expected, stored, optional)
    known = {*expected, *tied}
    ignored = re.compile("|".join(passed_over(model)))
    spare = [name for name in stored if name not in known and not ignored.search(name)]
    may_be_renamed = bool(spare and faults.keys() - stored)
    strays = dict.fromkeys(() if may_be_renamed else find_strays(spare, expected), STRAY)
    spare = [name for name in spare if name not in strays]
    warning = f"The model has no use for {first_few(spare)}." if spare else None
    return Comparison(faults | strays, warning, _is_fragment(expected, stored), may_be_renamed)


def _is_fragment(expected: Shapes, stored: Stored) -> bool:
    return 2 * sum(stored.get(name) == shape for name, shape in expected.items()) <= len(expected)


def _misfits(expected: Shapes, stored: Stored, optional: Sequence[str] = ()) -> dict[str, str]:
    faults = {}
    for name, shape in expected.items():
        if name not in stored and not any(re.search(pattern, name) for pattern in optional):
            faults[name] = f"is missing; the model needs it, shaped {list(shape)}"
        elif (found := stored.get(name)) is not None and found != shape:
            faults[name] = f"is shaped {list(found)}, but the config makes it {list(shape)}"
    return faults


def _mistrals(params: Mapping[str, Any], stored: Stored) -> Shapes:
    """A dense model's tensors in Mistral's own layout, which transformers does not read."""
    keys = "n_layers", "dim", "hidden_dim", "head_dim", "n_heads", "n_kv_heads", "vocab_size"
    is_plain = "tok_embeddings.weight" in stored and not setting(params, "moe", "kv_lora_rank")
    if not is_plain or any(type(params.get(key)) is not int for key in keys):
        return {}
    blocks, dim, inner, head, heads, kv_heads, tokens = (params[key] for key in keys)
    block: Shapes = {"attention_norm": (dim,), "ffn_norm": (dim,)}
    block |= {"attention.wq": (heads * head, dim), "attention.wo": (dim, heads * head)}
    block |= dict.fromkeys(("attention.wk", "attention.wv"), (kv_heads * head, dim))
    block |= {f"feed_forward.w{n}": (dim, inner) if n == 2 else (inner, dim) for n in (1, 2, 3)}
    layers = {f"layers.{at}.{leaf}": shape for at in range(blocks) for leaf, shape in block.items()}
    layers |= {"norm": (dim,)} | (
        {} if params.get("tied_embeddings") else {"output": (tokens, dim)}
    )
    return {f"{layer}.weight": shape for layer, shape in layers.items()}


def _as_expected(model: Any, stored: Stored, expected: Shapes) -> Stored:
    """transformers loads a tensor from more names than the one that it saves it under."""
    mapping = KeyMapping(model)

    def loaded(name: str) -> str:
        return mapping.renamed(name).removeprefix(f"{model.base_model_prefix}.")

    absent = {loaded(name): name for name in expected.keys() - stored}
    aliases = {name: absent.get(loaded(name), name) for name in stored.keys() - expected if absent}
    return {aliases.get(name, name): shape for name, shape in stored.items()}


def _refuse_spare_experts(model: Any, stored: Stored) -> None:
    """Each would be split off and compared."""
    held = sum(shape[0] if shape and len(shape) == 3 else 1 for shape in stored.values())
    stacks = (x for name, x in model.named_parameters() if x.ndim == 3 and "experts" in name)
    if (count := sum(map(len, stacks))) > SPARE_MODULES + MODULES_PER_TENSOR * held:
        raise OversizedError(f"makes {count:,} experts' matrices, for {held} tensors")


def _oversized(fact: str) -> Comparison:
    return Comparison({"config.json": fact}, is_fragment=True)


def _not_compared(reason: str) -> Comparison:
    return Comparison(warning=f"Tensors were not compared with the model's own list: {reason}.")


def _spelled(config: Mapping[str, Any], name: str) -> str:
    """One name for a tensor that files have under several."""
    if name.endswith(".weight"):
        return f"{released_name(config, layer_name(name))}.weight"
    return re.sub(r"LayerNorm\.(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)


def _agreement(shapes: Shapes, stored: Stored) -> tuple[int, int]:
    return len(shapes.keys() & stored), len(shapes.items() & stored.items())


def _namings(config: Mapping[str, Any], model: Any, stored: Stored) -> Iterator[Shapes]:
    """The model's tensors under each set of names that transformers would load them from."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    for name in model.all_tied_weights_keys:
        state.pop(name, None)
    for tensors in (state, revert_weight_conversion(model, dict(state))):
        for prefix in ("", f"{model.base_model_prefix}."):
            specs = {
                name.removeprefix(prefix): Spec.of(tensor)
                for name, tensor in tensors.items()
                if name.startswith(prefix) or name in stored  # an embedding model has no head
            }
            shapes = _as_stored(Original(config, specs), stored)
            yield {_spelled(config, name): shape for name, shape in shapes.items()}


def _as_stored(model: Original, stored: Stored) -> Shapes:
    """Split the experts that the checkpoint has split."""
    parts: dict[str, Shapes] = defaultdict(dict)
    for name, view in model.views.items():
        if view.expert is not None and view.tensor not in stored:
            parts[view.tensor][name] = model.shape(name)
    shapes: Shapes = {}
    for name, spec in model.specs.items():
        shapes |= parts.get(name, {name: spec.shape})
    return shapes
