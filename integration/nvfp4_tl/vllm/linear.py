"""The method that vLLM calls to set up and run one NVFP4 linear or output head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nvfp4_linear import ops
from nvfp4_linear.backends import BACKENDS, Prepared, choose_backend
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from nvfp4_tl.vllm import announce, fusion
from nvfp4_tl.vllm.compile_cache import add_to_cache_key
from nvfp4_tl.vllm.loader import Loader
from nvfp4_tl.vllm.settings import Settings
from nvfp4_tl.vllm.shard import Shard
from nvfp4_tl.vllm.sharded import bypasses_loaders
from nvfp4_tl.vllm.stored import as_loaded
from nvfp4_tl.vllm.weight_cache import settle_layout
from nvfp4_tl.vllm_internals import (
    PROCESSED,
    LinearBase,
    LinearMethodBase,
    envs,
    get_current_vllm_config,
    is_weights_pre_processed,
    register_weight_loader_v2_supported_method,
    replace_parameter,
)


@register_weight_loader_v2_supported_method
class NVFP4LinearMethod(LinearMethodBase):
    """After loading, the layer holds its matrix once, in the layout of the chosen backend."""

    supports_pre_processed_weights = True

    def __init__(self, loader: Loader, names: Sequence[str], settings: Settings) -> None:
        vllm_config = get_current_vllm_config()
        self.loader = loader
        self.names = names
        self.settings = settings
        self.uses_meta_device = loader.uses_meta_device
        self.compilation_config = vllm_config.compilation_config
        self.is_bypassed = bypasses_loaders(vllm_config)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.scale_shape: torch.Size | None = None  # of the global scale, once loaded
        if settings.fuse:
            fusion.install(self.compilation_config)

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **extra_weight_attrs: Any,
    ) -> None:
        shard = Shard.of(layer, self.names, output_partition_sizes, input_size_per_partition)
        self.loader.attach(layer, shard, weight_loader)
        self.out_features = shard.rows
        is_halved = len(output_partition_sizes) == 2 and len(set(output_partition_sizes)) == 1
        self.is_gated = self.settings.fuse and is_halved

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if getattr(layer, PROCESSED, False):
            return
        layer.quant_config.check_built_model()
        weight = None if is_weights_pre_processed() else self.loader.finish(layer, self.is_bypassed)
        requested, activations = self.settings.backend, self.settings.activations
        device = layer.weight.device
        choice = choose_backend(device, requested, activations, layer.params_dtype)
        announce("nvfp4_tl uses the %s", choice)
        if weight is not None:
            weight = self._shaped_as_before(weight, layer.prefix)
            prepared = choice.backend.prepare_for(weight, activations, self.is_gated)
            for name, tensor in zip(STORED_NAMES, prepared, strict=True):
                hold(layer, name, tensor)
        self.backend_name = choice.backend.name
        method = f"{self.backend_name} {activations}"
        settle_layout(layer, layer.prefix, device, method, self.is_gated)
        add_to_cache_key(self.compilation_config, layer.prefix, method, held(layer, STORED_NAMES))
        setattr(layer, PROCESSED, True)

    def as_loaded(self, layer: LinearBase) -> dict[str, Tensor]:
        """The parameters as a `StoredLoader` holds them, on the CPU."""
        shard = self.loader.shard
        backend = BACKENDS[self.backend_name]
        weight = backend.restore(held(layer, STORED_NAMES), shard.rows, shard.columns)
        codes, scales, part_scales = as_loaded(weight, [part.rows.start for part in shard.parts])
        tensors = codes, scales.view(torch.float8_e4m3fn), part_scales
        return dict(zip(STORED_NAMES, tensors, strict=True))

    def tie_weights(self, layer: LinearBase, embed_tokens: object) -> NoReturn:
        raise NVFP4Error(
            f"{layer.prefix} is quantized, but the model ties it to the embeddings. Quantize the "
            "model again leaving it alone, or set tie_word_embeddings to false in config.json."
        )

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(
            x,
            layer.weight,
            layer.weight_scale,
            layer.weight_scale_2,
            bias,
            self.out_features,
            self.backend_name,
            self.batch_invariant,
            self.settings.activations,
        )

    def _shaped_as_before(self, weight: NVFP4Weight, name: str) -> NVFP4Weight:
        """A reload must fit the tensors that compiled and captured graphs already read."""
        scale = weight.global_scale
        if self.scale_shape is None:
            self.scale_shape = scale.shape
        if scale.ndim > len(self.scale_shape):
            raise NVFP4Error(
                f"The parts of {name} have unequal global scales, but the engine started with "
                "equal ones, and has room for only one. Start it on this checkpoint."
            )
        return replace(weight, global_scale=scale.expand(self.scale_shape).contiguous())


def held(layer: nn.Module, names: Sequence[str]) -> Prepared:
    return Prepared(*(getattr(layer, name).data for name in names))


def hold(layer: nn.Module, name: str, tensor: Tensor) -> None:
    """Make `tensor` a parameter's data. vLLM would put a smaller one in the old, larger memory."""
    if tensor.nbytes < getattr(layer, name, tensor).nbytes:
        replace_parameter(layer, name, tensor.new_empty(0))
    replace_parameter(layer, name, tensor)
