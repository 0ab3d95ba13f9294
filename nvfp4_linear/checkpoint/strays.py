"""Which of the tensors that a model has no use for must stop its load.

One inside a block that the model has, such as a bias, was part of what that block computed. One
outside them may be a draft head's or another task's, and is left to whoever wants it.
"""

import re
from collections.abc import Iterable
from typing import Any

from nvfp4_linear.checkpoint.policy import is_tower

STRAY = "has no place in the model that config.json describes"
DROP_IT = "Correct config.json, or leave such tensors out: `weight_tools convert --drop-strays`."
# Older files hold these, which a model now computes for itself.
_OLD_BUFFERS = r"\.(inv_freq|(cos|sin)_cached|position_ids|masked_bias|\w*mask|att\w*n\.bias)$"
_BLOCK = re.compile(r"(?:model\.)?(.*?\.\d+\.)")


def passed_over(model: Any) -> list[str]:
    """Patterns of the stored tensors that a transformers model knowingly leaves unread."""
    return [_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]


def find_strays(spare: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Of the `spare` tensors, given the names of the model's own."""
    blocks = {block[1] for block in map(_BLOCK.match, wanted) if block}
    inside = (name for name in spare if (block := _BLOCK.match(name)) and block[1] in blocks)
    return [name for name in inside if not is_tower(name)]
