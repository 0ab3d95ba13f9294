"""Let a model be built and loaded, though it needs kernels that have no stand-ins."""

import sys
from unittest import mock

from cpu_shim_platform import ShimPlatform
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as float_experts
from vllm.model_executor.layers.quantization import modelopt
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

GPU_ONLY = (
    "vllm_flash_attn",
    "vllm_flash_attn.flash_attn_interface",
    "v1.attention.backends.flashinfer",
    "v1.attention.backends.mla.prefill.flash_attn",
)


def pretend_to_have_kernels():
    CPUFp8BlockScaledMMKernel.is_supported = lambda *_: (True, None)
    modelopt.init_mxfp8_linear_kernel = mock.MagicMock()
    float_experts.select_unquantized_moe_backend = lambda **_: (None, None)
    CPUMLAImpl.is_sparse = True
    VllmConfig._validate_model_runner = lambda _: None
    for module in GPU_ONLY:
        sys.modules[f"vllm.{module}"] = mock.MagicMock(FlashInferImpl=object)
    stubbed = "HYV4VLForConditionalGeneration"  # on a CPU
    ModelRegistry.register_model(stubbed, f"vllm.models.hy_v4.common.vl_model:{stubbed}")
    dense = ShimPlatform.get_attn_backend_cls

    def backend(selected, attn_selector_config, **options):
        return dense(selected, attn_selector_config._replace(use_sparse=False), **options)

    ShimPlatform.get_attn_backend_cls = staticmethod(backend)
