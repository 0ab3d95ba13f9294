"""The method that vLLM calls to set up and run a layer's NVFP4 experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends import Prepared, choose_expert_backend
from nvfp4_linear.moe import Adapter, Experts, stack
from nvfp4_linear.moe.op import apply_experts
from nvfp4_tl.vllm import announce
from nvfp4_tl.vllm.compile_cache import add_to_cache_key
from nvfp4_tl.vllm.experts.loader import ExpertLoader
from nvfp4_tl.vllm.experts.share import DOWN, UP, Share
from nvfp4_tl.vllm.experts.support import activation_of, refuse_unsupported
from nvfp4_tl.vllm.layers import Mixture
from nvfp4_tl.vllm.linear import hold
from nvfp4_tl.vllm.settings import Settings
from nvfp4_tl.vllm_internals import (
    PROCESSED,
    FusedMoEMethodBase,
    RoutedExperts,
    envs,
    get_current_vllm_config,
)


class NVFP4ExpertsMethod(FusedMoEMethodBase):
    """After loading, the loader's parameters hold the experts once, as `stack` lays them out."""

    def __init__(
        self, layer: RoutedExperts, loader: ExpertLoader, mixture: Mixture, settings: Settings
    ) -> None:
        super().__init__(layer.moe_config)
        vllm_config = get_current_vllm_config()
        refuse_unsupported(layer, vllm_config)
        self.loader = loader
        self.mixture = mixture
        self.settings = settings
        self.activation = activation_of(layer.moe_config, layer.layer_name)
        self.compilation_config = vllm_config.compilation_config
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._held = {p: [f"{p}_{kind}" for kind in loader.names[:3]] for p in (UP, DOWN)}

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    @property
    def supports_eplb(self) -> bool:
        return True  # it moves experts along the first axis of every parameter

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """That describes weights to vLLM's own kernels."""

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        self.loader.attach(layer, Share.of(layer, self.mixture.name, self.mixture.is_numbered))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if getattr(layer, PROCESSED, False):
            return
        layer.quant_config.check_built_model()
        self.loader.check_complete(self.is_dummy)
        device = getattr(layer, self._held[UP][0]).device
        requested, activations = self.settings.backend, self.settings.activations
        choice = choose_expert_backend(device, requested, activations, layer.params_dtype)
        announce("nvfp4_tl runs experts on the %s", choice)
        self.backend_name = choice.backend.name
        for projection, names in self._held.items():
            matrix_of = partial(self.loader.matrix, layer, projection)
            count, gated = (
                len(self.loader.share.experts),
                projection == UP and self.activation.gated,
            )
            stacked = stack(choice.backend, count, matrix_of, activations, gated)
            for name, tensor in zip(names, stacked, strict=True):
                hold(layer, name, tensor)
            held, method = f"{layer.layer_name}.{projection}", f"{self.backend_name} {activations}"
            add_to_cache_key(self.compilation_config, held, method, stacked)
        setattr(layer, PROCESSED, True)

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM runs the shared experts itself, and sums the ranks' results."""
        weights = topk_weights.float()  # as it already is from all but a model's own router
        if layer.apply_router_weight_on_input:
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        return self.run(layer, x, topk_ids, weights)

    def run(
        self,
        layer: RoutedExperts,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """What this rank's experts add. `ids` count the experts of all ranks."""
        if layer.use_ep:  # the map gives -1 for another rank's expert, and padding has an id of -1
            ids = torch.where(ids >= 0, layer.expert_map[ids], -1)
        settings = self.backend_name, self.batch_invariant, self.settings.activations
        return apply_experts(x, ids, weights, self._experts(layer), *settings, adapter)

    def _experts(self, layer: RoutedExperts) -> Experts:
        """Looked up for each call, because offloading and reloading replace the tensors."""
        held = layer._parameters
        up, down = (Prepared(*[held[name] for name in self._held[p]]) for p in (UP, DOWN))
        width = self.moe.intermediate_size_per_partition
        return Experts(up, held.get("w13_bias"), down, held.get("w2_bias"), width, self.activation)
