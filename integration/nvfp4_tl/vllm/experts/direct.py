"""Hand experts' tensors straight to their layers, past the model's own loading code.

Most such code takes single experts, and gets them. But it knows at most one way to stack them, a
few models take nothing else, and none finds the experts again once LoRA has wrapped them.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from nvfp4_linear.checkpoint.experts import DOWN, GATE, UP, expert_of, split_stack
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm.checks import FLOATS, expect

_ROUTER_BIAS = "e_score_correction_bias"
_SHARDS = {GATE: "w1", UP: "w3", DOWN: "w2", "w1": "w1", "w3": "w3", "w2": "w2"}


class DirectExperts:
    """For one call of `load_weights`. A layer of quantized experts has an `nvfp4_mixture`."""

    def __init__(self, model: nn.Module) -> None:
        self.loaded: set[str] = set()  # parameters, by their names in the model
        # A reload replaces a layer's parameters once it has enough, so they are looked up now.
        self._all_layers = {
            layer.nvfp4_mixture.name: (path, layer, dict(layer.named_parameters()))
            for path, layer in model.named_modules()
            if "nvfp4_mixture" in vars(layer)
        }
        self._layers = {
            name: (path, layer, parameters)
            for name, (path, layer, parameters) in self._all_layers.items()
            if layer.nvfp4_mixture.layouts or "base_layer" in path
        }
        mixtures = (layer.nvfp4_mixture for _, layer, _ in self._layers.values())
        self._layouts = {parent: layout for m in mixtures for parent, layout in m.layouts.items()}

    def split(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The single experts' tensors in a stack, or else the tensor as it is."""
        views = split_stack(name, Spec.of(tensor), self._layouts)
        for single, view in views.items():
            yield single, view.cut(tensor if view.expert is None else tensor[view.expert])
        if not views:
            yield name, tensor

    def load(self, name: str, tensor: Tensor) -> bool:
        """Load a single expert's tensor, or tell that it is not for one of these layers."""
        stored, _, kind = name.rpartition(".")
        if kind == _ROUTER_BIAS and stored in self._all_layers:
            return self._load_router_bias(stored, name, tensor)
        expert = expert_of(stored)
        if not expert or expert.mixture not in self._layers or expert.leaf not in _SHARDS:
            return False
        path, layer, parameters = self._layers[expert.mixture]
        moe = layer.moe_config
        shard = "w1" if expert.leaf == UP and not moe.is_act_and_mul else _SHARDS[expert.leaf]
        held = f"{'w2' if shard == 'w2' else 'w13'}_{kind}"
        if held not in parameters or expert.number >= moe.num_logical_experts:
            raise NVFP4Error(
                f"The model has no place for {name} among its {moe.num_logical_experts} experts. "
                f"config.json does not describe this checkpoint. {REMEDY}"
            )
        # The load balancer's replicas follow the experts, in the same order.
        for replica in range(expert.number, moe.num_experts, moe.num_logical_experts):
            parameters[held].weight_loader(parameters[held], tensor, held, shard, replica)
        self.loaded.add(f"{path}.{held}")
        return True

    def _load_router_bias(self, mixture: str, name: str, tensor: Tensor) -> bool:
        """Laguna stores it among the experts, where vLLM drops it."""
        path, _, parameters = self._all_layers[mixture]
        if (bias := parameters.get(_ROUTER_BIAS)) is None:
            return False
        expect(tensor, name, FLOATS, list(bias.shape))
        getattr(bias, "weight_loader", lambda held, new: held.data.copy_(new))(bias, tensor)
        self.loaded.add(f"{path}.{_ROUTER_BIAS}")
        return True
