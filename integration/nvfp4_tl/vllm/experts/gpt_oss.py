"""Get single experts past the loading code of vLLM's gpt-oss.

That code copies fused tensors straight into the parameters, and drops single gates and ups. Only
what is called `experts.<e>.w13_weight` or `w2_weight` reaches a loader. So every tensor of the
experts travels under such a name, and carries its true address as an attribute.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor

from nvfp4_linear.errors import NVFP4Error

MODEL_TYPE = "gpt_oss"
_SINGLE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.(\w+)")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_bias)?")
_SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_ADDRESS = "nvfp4_tl_address"

Weights = Iterable[tuple[str, Tensor]]


def true_address(tensor: Tensor) -> tuple[str, str] | None:
    """The shard id and the kind of a tensor that `address_singles` has renamed."""
    return getattr(tensor, _ADDRESS, None)


def refuse_singles(mixture: str, stored_layers: Collection[str]) -> None:
    """For experts that are left to vLLM, whose loader would not know their true addresses."""
    if f"{mixture}.0.up_proj" in stored_layers:
        raise NVFP4Error(
            f"{mixture} is stored as single experts, which vLLM's gpt-oss loads only in NVFP4. "
            "Quantize the model again, with these experts."
        )


def address_singles(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        if match := _SINGLE.fullmatch(name):
            mixture, expert, leaf, kind = match.groups()
            name = f"{mixture}.{expert}.{'w2' if leaf == 'down_proj' else 'w13'}_weight"
            setattr(tensor, _ADDRESS, (_SHARDS[leaf], kind))
        yield name, tensor


def split_fused(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Fused weights are [experts, in, out], and the outputs of gate and up alternate."""
    for name, tensor in weights:
        if not (match := _FUSED.fullmatch(name)):
            yield name, tensor
            continue
        mixture, fused, is_bias = match.groups()
        leaves = ["down_proj"] if fused == "down_proj" else ["gate_proj", "up_proj"]
        for expert, whole in enumerate(tensor):
            for index, leaf in enumerate(leaves):
                single = f"{mixture}.{expert}.{leaf}.{'bias' if is_bias else 'weight'}"
                yield single, whole.t()[index :: len(leaves)]
