"""The scales that `--activations fp4` and `--kv-cache fp8` add, as far as names alone tell them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nvfp4_linear.checkpoint.names import attention_scale_names, has_kv_cache, is_token_table
from nvfp4_linear.checkpoint.policy import is_tower
from nvfp4_linear.checkpoint.scheme import W4A4, W4A16, Scheme
from nvfp4_linear.errors import NVFP4Error
from weight_tools.model.original import Original

_QUERIES = "q_proj", "qkv_proj", "q_b_proj"
_KEYS = "k_proj", "qkv_proj"


@dataclass(frozen=True)
class Scales:
    inputs: Mapping[str, float] = field(default_factory=dict)  # by layer
    kv: Mapping[str, float] = field(default_factory=dict)  # by our name for the tensor

    @classmethod
    def foreseen(cls, layers: list[str], attentions: list[str]) -> "Scales":
        """For a plan, which needs no values."""
        kv = (name for each in attentions for name in attention_scale_names(f"{each}.kv_scale"))
        inputs = (layer for layer in layers if not is_token_table(layer))
        return cls(dict.fromkeys(inputs, 1.0), dict.fromkeys(kv, 1.0))

    def scheme(self, layer: str) -> Scheme:
        return W4A4 if layer in self.inputs else W4A16


def cached_attentions(model: Original, remedy: str) -> list[str]:
    """The language model's attentions. Refuses those for which engines cache something else."""
    split = (layer.rpartition(".") for layer in model.roles if not is_tower(layer))
    found = [*dict.fromkeys(parent for parent, _, leaf in split if leaf in _QUERIES)]
    found = [name for name in found if has_kv_cache(name)]
    keyless = [n for n in found if not any(f"{n}.{leaf}" in model.roles for leaf in _KEYS)]
    if keyless or not found:
        raise NVFP4Error(
            f"{keyless[0] if keyless else 'This model'} has no {' or '.join(_KEYS)}, so the scales "
            f"of its KV cache cannot be calibrated. {remedy}"
        )
    return found
