"""Give the experts' tensors the names and the form that a model's own loading code needs."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm.experts import gpt_oss

if TYPE_CHECKING:
    from vllm.model_executor.models.utils import WeightsMapper

_TEXT_LLAMA4 = "llama4_text"
# Once LoRA has wrapped the experts, a reload passes over any that lack PEFT's names.
_UNDER_LORA = {re.compile(r"(\.experts\.\d+\.\w+)\.(\w+)$"): r"\1.base_layer.\2"}
# ModelOpt's fused scales, which only the multimodal Llama 4 renames itself.
_LLAMA4_SCALES = {
    re.compile(rf"\.experts\.{fused}_(?=\w+_scale)"): f".experts.{projection}_"
    for fused, projection in (("gate_up_proj", "w13"), ("down_proj", "w2"))
}


@dataclass
class ExpertNames:
    """Filled in as the model is built."""

    model_type: str
    codes: str  # the format's name for them
    counts: dict[str, int] = field(default_factory=dict)  # of the experts of each NVFP4 mixture
    is_under_lora: bool = False

    @property
    def splits_fused(self) -> bool:
        return self.model_type == gpt_oss.MODEL_TYPE

    def refuse_fused_fp8(self, mixture: str) -> None:
        """One of these models would drop the scales, and the other give them only to expert 0."""
        if self.model_type in (gpt_oss.MODEL_TYPE, _TEXT_LLAMA4):
            raise NVFP4Error(
                f"{mixture} is FP8 in 3-D tensors, whose scales vLLM's {self.model_type} model "
                "does not load. Quantize the model again, with these experts in NVFP4."
            )

    def mapper(self) -> "WeightsMapper":
        from vllm.model_executor.models.utils import WeightsMapper

        if self.splits_fused:
            split = partial(gpt_oss.split_fused, self.counts)
            address = partial(gpt_oss.address_singles, self.codes)
            return WeightsMapper(weights_transforms=[split, address])
        scales = _LLAMA4_SCALES if self.model_type == _TEXT_LLAMA4 else {}
        return WeightsMapper(orig_to_new_regex=scales | (_UNDER_LORA if self.is_under_lora else {}))
