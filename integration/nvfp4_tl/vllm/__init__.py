"""The vLLM plugin.

config.py         what vLLM calls: gives each layer its method
claim.py          which checkpoints our flag takes
headers.py        what the safetensors files hold
layers.py         which of the checkpoint's layers each of the model's is loaded from
stream.py         what happens to the tensors on their way to the model's loading code
translate.py      gives them one spelling
sharded.py        saves and loads each rank's own state
weight_cache.py   checks the layout of weights that vLLM's daemon shares
casts.py          keeps that code from reading quantized tensors as floats
settings.py       what the user asked for in --additional-config
linear.py         sets up and runs one linear, on the chosen backend
shard.py          how a rank's share of a fused linear maps onto the checkpoint's layers
loader.py         checked loading of a linear's tensors ...
stored.py         ... from a checkpoint that is already NVFP4
at_load.py        ... from one that is quantized as it loads
checks.py         what every loader demands of a tensor
experts/          all of that for the routed experts of a mixture
head.py           a head's NVFP4 copy: for a shortlist, or as it is tied to the embeddings
embedding.py      embeddings that are stored in NVFP4
fp8.py            hands a mixed checkpoint's FP8 layers to vLLM
kv_cache.py       a checkpoint's FP8 KV-cache scales
fusion.py         the compiler pass that folds norms and activations into the linears
patterns.py       finds those in a graph
compile_cache.py  keeps torch.compile's cached graphs apart
"""

from nvfp4_linear.backends import Choice
from nvfp4_tl.vllm_internals import init_logger

logger = init_logger("vllm.nvfp4_tl")  # vLLM prints only the loggers under its own


def announce(message: str, choice: Choice) -> None:
    """Log a choice of backend once, as a warning if it is a fallback."""
    log_once = logger.warning_once if choice.is_fallback else logger.info_once
    log_once(message, str(choice))
