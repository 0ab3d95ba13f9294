"""What a transformers model needs beyond any other module: its config, and its names in files.

transformers is never imported here. Whoever holds one of its models has imported it already.
"""

import copy
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear import floats
from nvfp4_linear.checkpoint.base import Contents
from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.experts import DOWN, released_name
from nvfp4_linear.checkpoint.native import Native
from nvfp4_linear.checkpoint.policy import is_head_or_router
from nvfp4_linear.experts import NVFP4Experts
from nvfp4_linear.layer import QuantizedLayer
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.model.fused_experts import FusedExperts

_ANY_EXPERT = ".0.layer.weight"


def is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def outermost(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The transformers models that `module` is or holds, each with the start of its names."""
    if is_pretrained(module):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from outermost(child, f"{prefix}{name}.")


def stored_names(model: nn.Module, keys: Iterable[str], without: str = "") -> dict[str, str]:
    """What `save_pretrained` calls each of these tensors. It lacks those that are reshaped.

    The module `without` is taken to have no parameters, as it will once it is quantized.
    """
    if not is_pretrained(model):
        return {key: key for key in keys}
    named = dict(model.named_parameters(remove_duplicate=False))
    named = {key: x for key, x in named.items() if not key.startswith(f"{without}.")}
    blanks = {key: torch.empty_like(tensor, device="meta") for key, tensor in named.items()}
    blanks |= {key: torch.empty(0, device="meta") for key in keys if key not in blanks}
    revert = sys.modules["transformers.core_model_loading"].revert_weight_conversion
    stored = {id(tensor): name for name, tensor in revert(model, dict(blanks)).items()}
    return {key: stored[id(blank)] for key, blank in blanks.items() if id(blank) in stored}


def stored_mixtures(model: nn.Module) -> dict[str, str]:
    """What the files call each module of stacked experts, if they hold its experts singly."""
    modules = model.named_modules(remove_duplicate=False)
    mixtures = {name: name for name, module in modules if DOWN in module._parameters}
    names = stored_names(model, [own + _ANY_EXPERT for own in mixtures]) if mixtures else {}
    for own in mixtures:
        # Step's models have names only for the stacks of their release.
        block, is_module, _ = names.get(f"{own}.{DOWN}", "").partition(f".{DOWN}.weight")
        usual = names.get(own + _ANY_EXPERT, own).removesuffix(_ANY_EXPERT)
        mixtures[own] = f"{block}.experts" if is_module else usual
    return mixtures


def reshaped_on_saving(model: nn.Module) -> set[str]:
    """The layers whose weights `save_pretrained` splits, merges or stores as bare parameters.

    It cannot do the first two to codes, and the last would part them from their scales.
    """
    reshaped = set()
    for prefix, part in outermost(model):
        whole = {key for key, name in stored_names(part, ()).items() if name.endswith(".weight")}
        keys = dict(part.named_parameters()).keys() - whole
        reshaped |= {prefix + key.removesuffix(".weight") for key in keys}
    return reshaped


def with_stored_names(model: nn.Module, name: str, fused: FusedExperts) -> FusedExperts | None:
    """The experts at `name`, with the names that their family's loaders look for, if any."""
    for start, part in outermost(model):
        if name.startswith(start):
            try:
                stored_names(part, (), without=name.removeprefix(start))
            except ValueError:  # they are merged with another module's, as in ERNIE 4.5 VL
                return None
            if released_name(part.config.to_dict(), layer := f"mixture.experts.0.{DOWN}") != layer:
                return fused.numbered()
    return fused


@torch.no_grad()
def initial_buffer(model: nn.Module, name: str) -> Tensor | None:
    """The values that transformers gives a buffer, such as a rotary embedding's, if it does."""
    *path, leaf = name.split(".")
    above = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owner: Any = next(filter(is_pretrained, reversed(above)), None)
    if owner is None or leaf not in above[-1]._buffers:
        return None
    results = []
    for fill in 0, 1:  # one that is not initialised keeps it
        twin = copy.copy(above[-1])
        twin._buffers = {
            key: buffer if buffer is None else torch.full_like(buffer, fill, device="cpu")
            for key, buffer in twin._buffers.items()
        }
        owner._init_weights(twin)
        results.append(twin.get_buffer(leaf))
    return results[0] if torch.equal(*results) else None


def quantization_config(model: nn.Module, as_pretrained: bool = False) -> dict[str, Any]:
    """Of the model as it stands, under its own names or those of `save_pretrained`."""
    in_features, ignore = {}, []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, NVFP4Linear):
            in_features[name] = module.in_features
        elif isinstance(module, NVFP4Experts):
            in_features |= {f"{name}.{n}".lstrip("."): k for n, k in module.widths().items()}
        elif floats.is_linear(module) or _is_router(name, module):
            ignore.append(name)
    if as_pretrained:
        names = stored_names(model, [f"{layer}.weight" for layer in (*in_features, *ignore)])
        layers = {k.removesuffix(".weight"): v.removesuffix(".weight") for k, v in names.items()}
        in_features = {layers.get(name, name): width for name, width in in_features.items()}
        ignore = [layers[name] for name in ignore if name in layers]
    settings = {m.activations for m in model.modules() if isinstance(m, QuantizedLayer)}
    activations = settings.pop() if len(settings) == 1 and settings != {"auto"} else None
    contents = Contents({}, in_features, ignore, activations=activations)
    return Native.quantization_config(contents)


def _is_router(name: str, module: nn.Module) -> bool:
    """transformers' routers are bare matrices, and vLLM's are linears."""
    return "weight" in module._parameters and is_head_or_router(name)


@contextmanager
def swapping(model: nn.Module) -> Iterator[None]:
    """Afterwards, `save_pretrained` writes each transformers model within as a quantized one."""
    parts = [(part, stored_mixtures(part)) for _, part in outermost(model)]
    yield
    for part, mixtures in parts:
        keep_expert_names(part, mixtures)
        _declare_quantized(part)


def keep_expert_names(model: Any, mixtures: Mapping[str, str]) -> None:
    """Have `save_pretrained` call quantized experts as `mixtures` does.

    Its rules are for stacks. They miss Step's single experts, and mistake HY-V4's and Inkling's.
    """
    wanted = {
        f"{own}.{layer}.weight": f"{mixtures[own]}.{layer}.weight"
        for own, module in model.named_modules()
        if own in mixtures and isinstance(module, NVFP4Experts)
        for layer in module.widths()
        if layer.startswith("0.")
    }
    if not wanted:
        return
    loading = sys.modules["transformers.core_model_loading"]
    rules = model._weight_conversions = _saving_rules(model)
    for converter in [rule for rule in rules if isinstance(rule, loading.WeightConverter)]:
        undo = converter.reverse_transform()
        if any(undo.rename_source_key(key)[1] for key in wanted):
            rules.remove(converter)  # so its own tensors are saved as the model holds them
    saved = stored_names(model, wanted)
    for right, wrong in {(_ending(name), _ending(saved[key])) for key, name in wanted.items()}:
        if right != wrong:
            patterns = re.escape(right).replace(r"\.0", r"\.(\d+)"), wrong.replace(".0", r".\1")
            rules.insert(0, loading.WeightRenaming(*patterns))  # the first is undone last


def _saving_rules(model: Any) -> list[Any]:
    """The conversions that `save_pretrained` would undo."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    mapping = sys.modules["transformers.conversion_mapping"]
    rules = mapping.get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if not isinstance(rule, mapping.PrefixChange)]


def _ending(weight: str) -> str:
    """What is the same in every block, such as mlp.experts.0.up_proj."""
    return ".".join(weight.split(".")[-5:-1])


def _declare_quantized(model: Any) -> None:
    earlier = getattr(model.config, "quantization_config", None) or {}
    earlier = earlier if isinstance(earlier, Mapping) else earlier.to_dict()
    is_ours = earlier.get("quant_method", QUANT_METHOD) == QUANT_METHOD
    if is_ours and any(isinstance(module, QuantizedLayer) for module in model.modules()):
        stale = ["activations", "fp4_scales"]
        if getattr(model, "hf_quantizer", None) is None:  # only that saves a KV cache's scales
            stale.append("kv_cache_scheme")
        kept = {key: value for key, value in earlier.items() if key not in stale}
        shared, own = model.config, copy.copy(model.config)  # a float model may have it too
        own.quantization_config = kept | quantization_config(model, as_pretrained=True)
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
