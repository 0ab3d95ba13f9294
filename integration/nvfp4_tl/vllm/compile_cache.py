"""Keep vLLM from reusing a compiled graph that was traced with other weight layouts.

A graph holds each layer's backend name and tensor shapes. vLLM drops Dynamo's guards and finds
cached graphs by a hash of its config, which knows neither the backend that "auto" chose, nor this
release's layouts, nor whether a fused layer's global scales were equal. So all of that is digested
into one entry of `custom_ops`: the list is hashed after loading, and unlike `additional_config` it
is shared by the copies of the config that submodels compile under.
"""

import hashlib

from nvfp4_linear import ops
from nvfp4_linear.backends import Prepared
from nvfp4_tl.vllm_internals import CompilationConfig

_ENTRY = "+nvfp4_tl."


def add_to_cache_key(
    config: CompilationConfig, layer: str, method: str, prepared: Prepared
) -> None:
    """Make the cache key depend on how `layer` is held and run, whatever order layers come in."""
    layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in prepared]
    description = f"{ops.linear._schema} {layer} {method} {layouts}"
    digest = int.from_bytes(hashlib.sha256(description.encode()).digest())
    if earlier := next((op for op in config.custom_ops if op.startswith(_ENTRY)), None):
        config.custom_ops.remove(earlier)
        digest += int(earlier.removeprefix(_ENTRY), 16)
    entry = f"{_ENTRY}{digest % 2**64:016x}"
    config.custom_ops.append(entry)
    config.enabled_custom_ops[entry.removeprefix("+")] = 1  # or vLLM warns of an unknown op
