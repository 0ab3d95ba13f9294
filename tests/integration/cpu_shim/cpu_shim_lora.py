"""LoRA on experts, which vLLM has only for GPUs: its own code, less the two kernels at the end."""

import torch
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU


class ShimPunicaWrapper(PunicaWrapperCPU):
    add_lora_w13 = PunicaWrapperGPU.add_lora_w13
    add_lora_w2 = PunicaWrapperGPU.add_lora_w2

    def __init__(self, tokens, max_batches, device, lora_config):
        super().__init__(tokens, max_batches, device)
        self.token_mapping_meta = LoRAKernelMeta.make(lora_config.max_loras, tokens, device)

    def update_metadata(self, *args, **kwargs):
        super().update_metadata(*args, **kwargs)
        self.token_mapping_meta.prepare_tensors(self.token_lora_indices)

    def moe_lora_align_block_size(
        self, ids, tokens, block, experts, loras, enabled, expert_map, token_lora_mapping, **kw
    ):
        """Leaves the slots unsorted, as vLLM does for a small batch."""
        if token_lora_mapping is None:
            token_lora_mapping = self.token_mapping_meta.token_lora_mapping[:tokens]
        if expert_map is not None:
            ids = torch.where(ids >= 0, expert_map[ids], -1)
        return token_lora_mapping, None, ids.flatten(), None

    def add_lora_fused_moe(
        self,
        y,
        x,
        lora_a,
        lora_b,
        weights,
        sorted_slots,
        experts,
        padded,
        rank,
        top,
        shrink_config,
        expand_config,
        enabled,
        is_down=False,
        *,
        fully_sharded,
        token_lora_mapping,
        add_inputs,
        offset=0,
    ):
        assert add_inputs and x.dtype == y.dtype == lora_a[0].dtype
        assert y.shape[:2] == weights.shape and weights.is_contiguous()
        loras = token_lora_mapping.repeat_interleave(top)
        slots = ((loras >= 0) & (enabled[loras] != 0) & (experts >= 0)).nonzero()[:, 0]
        inputs, chosen = x[slots if is_down else slots // top], (loras[slots], experts[slots])
        for index, (a, b) in enumerate(zip(lora_a, lora_b, strict=True)):
            low = torch.einsum("srk,sk->sr", a[chosen], inputs)
            if fully_sharded and rank == b.shape[-1]:
                low = tensor_model_parallel_all_reduce(low)
            elif fully_sharded:
                low = tensor_model_parallel_all_gather(low)
            change = torch.einsum("snr,sr->sn", b[chosen], low)
            change *= weights.view(-1, 1)[slots] if is_down else 1
            start = offset + index * b.shape[2]
            y.view(-1, y.shape[2])[slots, start : start + b.shape[2]] += change
