"""The slow imports, made once by the process that every engine is forked from."""

import gc
import importlib

from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

load_general_plugins()  # now, because a fork takes pytest's sys.path, which lacks the shim
get_quantization_config("fp8")  # looking up one method imports them all
registry._run_in_subprocess = lambda inspect: inspect()  # or each family imports vLLM again
for module in (
    "cpu_shim_loading",
    "cpu_shim_lora",
    "vllm.entrypoints.llm",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.model_executor.models.transformers",
    "vllm.v1.worker.cpu_worker",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
):
    importlib.import_module(module)
gc.freeze()  # vLLM collects garbage often, and would walk all of this every time
