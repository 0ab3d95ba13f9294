"""vLLM's CPU platform, without the parts that the CUDA wheel lacks."""

from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

torch.cpu._is_amx_tile_supported = lambda: False  # or vLLM picks native kernels where it has AMX


class ShimPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass  # the CUDA wheel has no vllm._C for CPUs

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # the runner without Triton, normally for CPUs other than x86

    @classmethod
    def supports_eplb(cls):
        return True  # though the CPU runner leaves it to the test to drive the load balancer

    @classmethod
    def get_punica_wrapper(cls):
        return "cpu_shim_lora.ShimPunicaWrapper"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # x86 insists on triton-cpu
            super().check_and_update_config(vllm_config)
