"""What happens to a checkpoint's tensors on their way to a model's own loading code.

That code differs from model to model, and much of it drops what it does not know, or casts it.
vLLM's hook for this, `get_checkpoint_weight_mapper`, is skipped by some models and comes after the
renaming of others. So the `load_weights` of a model that uses our method is wrapped.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nvfp4_linear.checkpoint.config import QUANT_METHOD
from nvfp4_linear.checkpoint.layer import part_of
from nvfp4_linear.checkpoint.policy import is_head_or_router
from nvfp4_tl.vllm import logger, sharded
from nvfp4_tl.vllm.casts import uncastable
from nvfp4_tl.vllm_internals import VllmConfig

if TYPE_CHECKING:
    from nvfp4_tl.vllm.config import NVFP4Config

Weights = Iterable[tuple[str, Tensor]]


@functools.cache
def install() -> None:
    """Have every model that this process creates with our method load through `_load_weights`."""
    from nvfp4_tl.vllm_internals import BaseModelLoader

    sharded.install()
    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def create_model(
        loader: Any, vllm_config: VllmConfig, model_config: Any, *args: Any, **kwargs: Any
    ) -> nn.Module:
        if hasattr(vllm_config.quant_config, "follow_loader"):
            vllm_config.quant_config.follow_loader(vllm_config, model_config)
        model = create(loader, vllm_config, model_config, *args, **kwargs)
        if config := _adopt(model, model_config.dtype):
            is_unset = getattr(loader, "enable_weights_track", False) is None
            if is_unset and config.account is None and model_config is vllm_config.model_config:
                logger.info_once("nvfp4_tl leaves it to vLLM to find what this checkpoint lacks")
                loader.enable_weights_track = True  # not for a draft, which may borrow tensors
            if sharded.is_sharded(vllm_config):
                sharded.expect_mark(model)
        return model

    def adopting(load: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(load)
        def load_weights(loader: Any, model: nn.Module, model_config: Any) -> None:
            _adopt(model, model_config.dtype)
            load(loader, model, model_config)

        return load_weights

    BaseModelLoader.create_model = create_model
    # A draft makes its config as it is created. If its target is not ours, we are then too late.
    for loader in BaseModelLoader.__subclasses__():
        loader.load_weights = adopting(loader.load_weights)


def _adopt(model: Any, dtype: torch.dtype) -> "NVFP4Config | None":
    """Wrap the loading code of a model that uses our method, once. Gives its config."""
    layers = (module for module in model.modules() if hasattr(module, "quant_method"))
    configs = filter(None, (getattr(layer, "quant_config", None) for layer in layers))
    config = next((each for each in configs if each.get_name() == QUANT_METHOD), None)
    if config and "nvfp4_config" not in vars(model):
        model.nvfp4_config, load = config, model.load_weights
        model.load_weights = functools.partial(_load_weights, config, model, dtype, load)
        for module in model.modules():
            if repack := getattr(module, "_repack_qkv", None):
                vars(module)["_repack_qkv"] = functools.partial(_sparing_scalars, repack)
    return config


def _load_weights(
    config: "NVFP4Config",
    model: nn.Module,
    dtype: torch.dtype,
    load: Callable[[Weights], set[str] | None],
    weights: Weights,
) -> set[str] | None:
    """Gives the names of the parameters that were loaded, if the model does."""
    from nvfp4_tl.vllm.embedding import with_float_tables
    from nvfp4_tl.vllm.experts.direct import DirectExperts
    from nvfp4_tl.vllm.translate import Translator

    experts, translate = DirectExperts(model), Translator(config.layers, model)

    def for_the_model() -> Iterator[tuple[str, Tensor]]:
        for stored in with_float_tables(config.layers, weights, dtype):
            for single in experts.split(*stored):
                is_claimed = part_of(single[0])[0] in config.layers.claimed
                for name, tensor in translate(*single):
                    if not experts.load(name, tensor):
                        prefix = "" if is_head_or_router(name.partition(".")[0]) else config.prefix
                        yield prefix + name, tensor if is_claimed else uncastable(name, tensor)

    loaded = load(for_the_model())
    if loaded is None:
        return None
    return _with_aliases(model, {*loaded, *experts.loaded, *_checking_themselves(model)})


def _checking_themselves(model: nn.Module) -> Iterator[str]:
    """Our loaders name what they lack, and some models do not report what they gave them."""
    from nvfp4_tl.vllm_internals import StackedColumnParallelLinear

    for path, layer in model.named_modules():
        if "nvfp4_loader" in vars(layer) or hasattr(vars(layer).get("quant_method"), "loader"):
            if isinstance(layer, StackedColumnParallelLinear):
                layer.pop_missing_shards()
            yield from (name for name, _ in layer.named_parameters(path, recurse=False))


def _sparing_scalars(repack: Callable[[Weights], Weights], weights: Weights) -> Weights:
    """vLLM's Bloom reorders every tensor of its QKV by head, and would fail on a global scale."""
    for name, tensor in weights:
        yield from [(name, tensor)] if tensor.numel() == 1 else repack([(name, tensor)])


def _with_aliases(model: nn.Module, names: set[str]) -> set[str]:
    """vLLM looks for a shared parameter under its first name, and may load it under another."""
    held = {name: id(each) for name, each in model.named_parameters(remove_duplicate=False)}
    loaded = {held[name] for name in names & held.keys()}
    return names | {name for name, parameter in held.items() if parameter in loaded}
