"""How large the layers' inputs and the KV cache's entries grow, and the scales that hold them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear.calibration.hooks import on_input
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.names import attention_scale_names, fused_group
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import E4M3_MAX
from nvfp4_linear.quantize import global_scale_for

_CACHE_KEYWORDS = "cache", "past_key_values"  # the second is its name in older transformers


class Ranges:
    """The largest magnitudes that were seen while it watched."""

    def __init__(self) -> None:
        self._inputs: dict[str, Tensor] = {}  # by `_peers`
        self._cached: dict[str, Tensor] = {}  # by our name for the scale
        self._layers: list[str] = []

    @contextmanager
    def of_inputs(self, linears: Mapping[str, nn.Module]) -> Iterator[None]:
        self._layers += linears
        with on_input(linears, lambda layer, x: _widen(self._inputs, _peers(layer), x)):
            yield

    @contextmanager
    def of_caches(self, attentions: Mapping[str, nn.Module]) -> Iterator[None]:
        """Keys are seen as a cache gets them: after their norm and their rotation."""
        with ExitStack() as stack:
            for name, module in attentions.items():
                hook = partial(_with_cache, _Cache(partial(self._note_entries, name)))
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        for name in attentions:
            if not self.has_cache(name):
                raise _no_plain_cache(name)

    def has_cache(self, attention: str) -> bool:
        """Whether its keys and values were seen."""
        return self._cached.keys() >= {*attention_scale_names(f"{attention}.kv_scale")}

    def input_scales(self) -> dict[str, float]:
        """Of the layers that were reached, or whose peers were."""
        scales = {n: float(global_scale_for(x)) for n, x in _finite(self._inputs).items()}
        return {layer: scales[_peers(layer)] for layer in self._layers if _peers(layer) in scales}

    def kv_scales(self) -> dict[str, float]:
        return {name: float(x / E4M3_MAX) or 1.0 for name, x in _finite(self._cached).items()}

    def _note_entries(self, attention: str, keys: Tensor, values: Tensor) -> None:
        names = attention_scale_names(f"{attention}.kv_scale")
        for name, entries in zip(names, (keys, values), strict=True):
            _widen(self._cached, name, entries)


class _Cache:
    """Stands in for transformers' own, and keeps nothing."""

    def __init__(self, note: Callable[[Tensor, Tensor], None]) -> None:
        self._note = note

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._note(keys, values)
        return keys, values

    def get_seq_length(self, *_: Any) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        raise _no_plain_cache("An attention of this model")


def _with_cache(cache: _Cache, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
    return args, kwargs | dict.fromkeys(kwargs.keys() & _CACHE_KEYWORDS, cache)


def _no_plain_cache(attention: str) -> NVFP4Error:
    return NVFP4Error(
        f"{attention} does not put keys and values of its own in a plain KV cache, so their "
        "scales cannot be calibrated. Drop --kv-cache."
    )


def _peers(layer: str) -> str:
    """A key for layers that share an input scale. An expert's own few tokens would set it low."""
    group = fused_group(layer)
    return f"{expert.mixture}.*.{expert.leaf}" if (expert := expert_of(group)) else group


def _widen(largest: dict[str, Tensor], name: str, x: Tensor) -> None:
    if x.numel():
        found = torch.stack(x.aminmax()).abs().max()
        largest[name] = found.maximum(largest.get(name, found))


def _finite(largest: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, value in largest.items():
        if not value.isfinite():
            raise NVFP4Error(
                f"The activations at {name} are not finite on the calibration data. Check that "
                "the original model works on it."
            )
    return largest
