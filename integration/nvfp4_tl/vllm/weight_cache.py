"""`--load-format ipc_cache`, which maps tensors that vLLM's daemon has already processed.

vLLM compares the daemon's config with the engine's, but not our settings, backend or release. So
each layer carries a digest of those, in a buffer that the daemon hands over with the weights.
"""

import functools
import hashlib

import torch
from torch import nn

from nvfp4_linear.backends.kernel_cache import library_digest
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm_internals import is_weights_pre_processed

_BUFFER = "nvfp4_layout"
_release = functools.cache(library_digest)


def settle_layout(layer: nn.Module, name: str, device: torch.device, *layout: object) -> None:
    """Note what decides how `layer` is held. If the daemon has, check that it is the same."""
    digest = hashlib.sha256(repr((_release(), layout)).encode()).digest()
    ours = torch.tensor(list(digest[:8]), dtype=torch.uint8, device=device)
    if not is_weights_pre_processed():
        layer.register_buffer(_BUFFER, ours, persistent=False)
    elif not ours.equal(getattr(layer, _BUFFER, ours[:0])):
        raise NVFP4Error(
            f"--load-format ipc_cache: the daemon holds {name} in another layout than this engine "
            "needs. Start both with the same nvfp4-tl and the same --additional-config."
        )
