"""Stand-ins for the kernels of vLLM's FP8 experts, and of its load balancer."""

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.router import base_router


def dequantized(weight, scale):
    """`scale` is one expert's: for the whole matrix, for each row, or for each whole tile."""
    grid = scale if scale.ndim == 2 else scale.view(-1, 1)
    tiles = weight.float().unflatten(1, (grid.shape[1], -1)).unflatten(0, (len(grid), -1))
    return (tiles * grid[:, None, :, None]).view(weight.shape)


class Fp8Experts(cpu_moe.CPUExpertsFp8):
    """SwiGLU on unrounded activations, as vLLM's Marlin kernels compute it."""

    _supports_current_device = _supports_quant_scheme = staticmethod(lambda *_: True)

    @staticmethod
    def prepare_fp8_weights(layer, w13, w2, w13_scale, w2_scale, *args, **kwargs):
        return w13, w2, w13_scale, w2_scale

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **kw):
        assert expert_map is None
        if kw["apply_router_weight_on_input"]:
            topk_weights = torch.ones_like(topk_weights)
        output.zero_()
        for expert in range(len(w1)):
            up = dequantized(w1[expert], self.w1_scale[expert])
            down = dequantized(w2[expert], self.w2_scale[expert])
            gate, linear = (hidden_states.float() @ up.T).chunk(2, dim=1)
            share = (topk_weights * (topk_ids == expert)).sum(dim=1, keepdim=True)
            output += share * ((F.silu(gate) * linear) @ down.T)


cpu_moe.CPUExpertsFp8 = Fp8Experts


def map_and_record(
    topk_ids, logical_to_physical_map, logical_replica_count, expert_load_view, record_enabled, **kw
):
    """Tokens take an expert's replicas in turn."""
    replicas = torch.arange(len(topk_ids))[:, None] % logical_replica_count[topk_ids]
    places = logical_to_physical_map[topk_ids, replicas]
    if record_enabled:
        expert_load_view += places.flatten().bincount(minlength=len(expert_load_view))
    return places.to(topk_ids.dtype)


base_router.eplb_map_to_physical_and_record = map_and_record
