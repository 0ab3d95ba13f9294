"""The method that vLLM calls to set up and run a layer's NVFP4 experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4_linear.backends import BACKENDS, Prepared, choose_expert_backend
from nvfp4_linear.moe import Adapter, Experts, stack
from nvfp4_linear.moe.op import apply_experts
from nvfp4_linear.moe.stack import unstack
from nvfp4_tl.vllm import announce
from nvfp4_tl.vllm.compile_cache import add_to_cache_key
from nvfp4_tl.vllm.experts.loader import ExpertLoader
from nvfp4_tl.vllm.experts.share import DOWN, UP, Share
from nvfp4_tl.vllm.experts.support import activation_of, refuse_unsupported
from nvfp4_tl.vllm.layers import Mixture
from nvfp4_tl.vllm.linear import held, hold
from nvfp4_tl.vllm.settings import Settings
from nvfp4_tl.vllm.sharded import bypasses_loaders
from nvfp4_tl.vllm.stored import as_loaded
from nvfp4_tl.vllm.weight_cache import settle_layout
from nvfp4_tl.vllm_internals import (
    PROCESSED,
    FusedMoEMethodBase,
    RoutedExperts,
    envs,
    get_current_vllm_config,
    is_weights_pre_processed,
)


class NVFP4ExpertsMethod(FusedMoEMethodBase):
    """After loading, the loader's parameters hold the experts once, as `stack` lays them out."""

    supports_pre_processed_weights = True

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
        self.is_bypassed = bypasses_loaders(vllm_config)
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
        self.loader.check_complete(self.is_bypassed or is_weights_pre_processed())
        device = getattr(layer, self._held[UP][0]).device
        requested, activations = self.settings.backend, self.settings.activations
        choice = choose_expert_backend(device, requested, activations, layer.params_dtype)
        announce("nvfp4_tl runs experts on the %s", choice)
        self.backend_name = choice.backend.name
        method, count = f"{self.backend_name} {activations}", len(self.loader.share.experts)
        for projection, names in self._held.items():
            if not is_weights_pre_processed():
                matrix_of = partial(self.loader.matrix, layer, projection)
                gated = projection == UP and self.activation.gated
                stacked = stack(choice.backend, count, matrix_of, activations, gated)
                for name, tensor in zip(names, stacked, strict=True):
                    hold(layer, name, tensor)
            name = f"{layer.layer_name}.{projection}"
            add_to_cache_key(self.compilation_config, name, method, held(layer, names))
        settle_layout(layer, layer.layer_name, device, method)
        setattr(layer, PROCESSED, True)

    def as_loaded(self, layer: RoutedExperts) -> dict[str, Tensor]:
        """The parameters as they were before `process_weights_after_loading`, on the CPU."""
        backend, share = BACKENDS[self.backend_name], self.loader.share
        tensors: dict[str, Tensor] = {}
        for projection, names in self._held.items():
            stacked, parts = held(layer, names), share.parts_of(projection)
            columns, starts = len(parts[0].columns), [part.place.start for part in parts]
            experts = [
                as_loaded(unstack(backend, stacked, place, columns), starts)
                for place in range(len(share.experts))
            ]
            tensors |= dict(zip(names, map(torch.stack, zip(*experts, strict=True)), strict=True))
        return tensors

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
        return self.run_held(layer, x, ids, weights, adapter)

    def run_held(
        self, layer: RoutedExperts, x: Tensor, ids: Tensor, weights: Tensor, adapter: Adapter | None
    ) -> Tensor:
        """The same, with `ids` that count only this rank's experts."""
        settings = self.backend_name, self.batch_invariant, self.settings.activations
        return apply_experts(x, ids, weights, self._experts(layer), *settings, adapter)

    def _experts(self, layer: RoutedExperts) -> Experts:
        """Looked up for each call, because offloading and reloading replace the tensors."""
        tensors = layer._parameters
        up, down = (Prepared(*[tensors[name] for name in self._held[p]]) for p in (UP, DOWN))
        width = self.moe.intermediate_size_per_partition
        up_bias, down_bias = tensors.get("w13_bias"), tensors.get("w2_bias")
        return Experts(up, up_bias, down, down_bias, width, self.activation)
