"""Get single experts past the loading code of vLLM's gpt-oss.

That code copies fused tensors straight into the parameters, and drops single gates and ups. Only
what is called after a parameter, as `experts.<e>.w2_weight`, reaches a loader. So every tensor of
the experts travels under such a name, and carries its true address as an attribute.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor

from nvfp4_linear.errors import NVFP4Error

MODEL_TYPE = "gpt_oss"
_SINGLE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.(\w+)")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:_(bias|\w+_scale\w*))?")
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


def address_singles(codes: str, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """`codes` is what the format calls them: "weight" or "weight_packed"."""
    for name, tensor in weights:
        if match := _SINGLE.fullmatch(name):
            mixture, expert, leaf, kind = match.groups()
            name = f"{mixture}.{expert}.{'w2' if leaf == 'down_proj' else 'w13'}_{codes}"
            setattr(tensor, _ADDRESS, (_SHARDS[leaf], kind))
        yield name, tensor


def split_fused(counts: Mapping[str, int], weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """`counts` has the mixtures to split, and how many experts each has.

    Fused weights are [experts, in, out], and the outputs of gate and up alternate. ModelOpt's codes
    and block scales lie the same way, and all experts share its other scales.
    """
    for name, tensor in weights:
        if not (match := _FUSED.fullmatch(name)) or match[1] not in counts:
            yield name, tensor
            continue
        mixture, fused, kind = match.groups("weight")
        leaves = ["down_proj"] if fused == "down_proj" else ["gate_proj", "up_proj"]
        is_shared = tensor.ndim < 2
        for expert in range(counts[mixture] if is_shared else len(tensor)):
            for index, leaf in enumerate(leaves):
                part = tensor.detach() if is_shared else tensor[expert].t()[index :: len(leaves)]
                yield f"{mixture}.{expert}.{leaf}.{kind}", part
