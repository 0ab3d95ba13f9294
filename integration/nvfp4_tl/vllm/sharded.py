"""`save_sharded_state` and `--load-format sharded_state`.

vLLM saves a model's `state_dict`, and copies that into the parameters of a model that it has only
built. A backend's layout would not fit those, and would tie the files to one GPU and one release.
So each layer is saved as its loader holds it.
"""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_tl.vllm_internals import VllmConfig

_MARK = "nvfp4_tl_as_loaded"  # files without it hold a backend's layout, and vLLM then misses it


def is_sharded(config: VllmConfig) -> bool:
    return config.load_config.load_format in ("sharded_state", "runai_streamer_sharded")


def bypasses_loaders(config: VllmConfig) -> bool:
    """Whether vLLM writes into the parameters itself."""
    return is_sharded(config) or config.load_config.load_format == "dummy"


def expect_mark(model: nn.Module) -> None:
    model.register_buffer(_MARK, torch.ones(1))


@functools.cache
def install() -> None:
    from nvfp4_tl.vllm_internals import ShardedStateLoader

    save = ShardedStateLoader.save_model

    @functools.wraps(save)
    def save_model(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if "nvfp4_config" in vars(model):
            save(SimpleNamespace(state_dict=functools.partial(_state, model)), *args, **kwargs)
        else:
            save(model, *args, **kwargs)

    ShardedStateLoader.save_model = staticmethod(save_model)


def _state(model: nn.Module) -> dict[str, Tensor]:
    @functools.cache  # a layer with two names must give the same tensors, to be saved once
    def as_loaded(layer: nn.Module) -> Mapping[str, Tensor | None]:
        method = getattr(layer, "quant_method", None)
        return method.as_loaded(layer) if method and hasattr(method, "as_loaded") else {}

    state: dict[str, Tensor | None] = {**model.state_dict(), _MARK: torch.ones(1)}
    for path, layer in model.named_modules(remove_duplicate=False):
        state |= {f"{path}.{name}": tensor for name, tensor in as_loaded(layer).items()}
    return {name: tensor for name, tensor in state.items() if tensor is not None}
