"""NVFP4 for serving engines. vLLM finds `register` through the `vllm.general_plugins` group."""


def register() -> None:
    """Make `nvfp4_tl` a quantization method of vLLM. Every vLLM process calls this."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from nvfp4_tl.vllm.config import NVFP4Config

    register_quantization_config(NVFP4Config.get_name())(NVFP4Config)
