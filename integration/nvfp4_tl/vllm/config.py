"""Which checkpoints are ours, and which method each of a model's layers gets.

Every vLLM process imports this file, so vLLM's layers are imported only once a model is built.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from nvfp4_linear.checkpoint.config import QUANT_METHOD, CheckpointConfig
from nvfp4_linear.checkpoint.names import is_head_or_router
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.ops import INPUT_DTYPES
from nvfp4_tl.vllm import REMEDY, logger
from nvfp4_tl.vllm.completeness import missing_tensors, stored_tensors
from nvfp4_tl.vllm.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.model_executor.models.utils import WeightsMapper


class NVFP4Config(QuantizationConfig):
    """`checkpoint` is None for a model that is to be quantized as it loads."""

    def __init__(self, checkpoint: CheckpointConfig | None = None) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        # These two follow vLLM's renaming of the checkpoint's layers.
        self.ignored_layers = set(checkpoint.ignore if checkpoint else ())
        self.padded_layers = dict(checkpoint.in_features or {}) if checkpoint else {}
        self.missing: list[str] | None = None

    @classmethod
    def get_name(cls) -> str:
        return QUANT_METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(INPUT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the reference backend runs everywhere

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # without a quantization_config, vLLM calls the constructor with no arguments

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(CheckpointConfig.from_json(config))

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> None:
        """Refuse another tool's checkpoint under our flag, which vLLM would quietly overrule."""
        method = hf_quant_cfg.get("quant_method")
        if user_quant == QUANT_METHOD and method != QUANT_METHOD:
            raise NVFP4Error(
                f"config.json: this checkpoint is already quantized, with quant_method {method!r}; "
                f"--quantization {QUANT_METHOD} takes its own checkpoints and unquantized ones. "
                "Drop the flag to use vLLM's kernels, or run `weight_tools quantize` on the "
                "original model."
            )

    def maybe_update_config(
        self, model_name: str, hf_config: PreTrainedConfig, revision: str | None = None
    ) -> None:
        """Read the checkpoint's headers, once for all ranks."""
        stored = stored_tensors(model_name, revision)
        self.missing = missing_tensors(stored, hf_config)
        for name in sorted(self.ignored_layers):
            if f"{name}.weight_scale" in stored:
                raise NVFP4Error(
                    f"config.json: quantization_config.ignore lists {name}, but the checkpoint "
                    "holds it quantized. Take it off the list, or quantize the model again."
                )

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        def rename(layer: str) -> str:  # the mapper's patterns are written for tensors
            return hf_to_vllm_mapper.map_name(f"{layer}.weight").removesuffix(".weight")

        self.ignored_layers = set(map(rename, self.ignored_layers))
        self.padded_layers = {rename(name): size for name, size in self.padded_layers.items()}

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        """Drop `input_scale`, which has no use while activations keep their precision."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper(orig_to_new_suffix={".input_scale": None})

    @cached_property
    def settings(self) -> Settings:
        default = self.checkpoint.activations if self.checkpoint else None
        return Settings.read(get_current_vllm_config().additional_config, default)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from nvfp4_tl.vllm.kv_cache import NVFP4KVCacheMethod, uses_kv_scales

        if isinstance(layer, LinearBase):
            self._refuse_incomplete(get_current_vllm_config())
            return self._linear_method(prefix, layer.input_size)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(prefix)
        return NVFP4KVCacheMethod(self) if uses_kv_scales(layer) else None

    def _linear_method(self, prefix: str, in_features: int) -> QuantizeMethodBase:
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod

        from nvfp4_tl.vllm.at_load import QuantizingLoader
        from nvfp4_tl.vllm.linear import NVFP4LinearMethod
        from nvfp4_tl.vllm.shard import checkpoint_layers
        from nvfp4_tl.vllm.stored import StoredLoader

        names = checkpoint_layers(prefix, self.packed_modules_mapping)
        ignored = [name for name in names if name in self.ignored_layers]
        if ignored == names or prefix in self.ignored_layers or is_head_or_router(prefix):
            return UnquantizedLinearMethod()
        if ignored:
            quantized = [name for name in names if name not in ignored]
            raise NVFP4Error(
                f"config.json: quantization_config.ignore lists {', '.join(ignored)} but not "
                f"{', '.join(quantized)}, and vLLM runs them as one matrix. Quantize the model "
                "again, ignoring all of them or none."
            )
        for name in names:
            if (stated := self.padded_layers.get(name, in_features)) != in_features:
                raise NVFP4Error(
                    f"config.json: quantization_config.in_features gives {name} {stated} columns, "
                    f"but the model gives it {in_features}. {REMEDY}"
                )
        loader_type = QuantizingLoader if self.checkpoint is None else StoredLoader
        return NVFP4LinearMethod(loader_type, names, self.settings)

    def _experts_method(self, prefix: str) -> QuantizeMethodBase | None:
        if self.checkpoint is not None:
            raise NVFP4Error(
                f"{prefix} is a mixture of experts, which this release cannot serve from an "
                f"{QUANT_METHOD} checkpoint. Serve the original model; with --quantization "
                f"{QUANT_METHOD}, all but its experts are quantized."
            )
        logger.warning_once("nvfp4_tl does not quantize experts; they keep their precision")
        return None

    def _refuse_incomplete(self, vllm_config: VllmConfig) -> None:
        if vllm_config.load_config.load_format == "dummy":
            return
        if self.missing is None:
            logger.info_once(
                "nvfp4_tl checks that the layers it runs are complete, but cannot tell whether "
                "this checkpoint lacks other tensors"
            )
            return
        uses_head = vllm_config.model_config.runner_type == "generate"
        if missing := [name for name in self.missing if uses_head or not is_head_or_router(name)]:
            more = f" and {len(missing) - 8} more tensors" if len(missing) > 8 else ""
            raise NVFP4Error(f"The checkpoint lacks {', '.join(missing[:8])}{more}. {REMEDY}")
