"""Have a model write text, by sampling from its own distribution.

Most pieces start from one random token, which spreads them over many subjects. If the model has a
chat template, the rest start where a user would speak, so that it writes both sides of a chat.
"""

import math
from collections.abc import Callable

import torch
from rich.filesize import decimal
from torch import Tensor
from transformers import GenerationConfig

from nvfp4_linear.errors import NVFP4Error
from weight_tools.device import free_bytes
from weight_tools.runner.model import Model
from weight_tools.terminal import progress
from weight_tools.text.tokenizer import Tokenizer

PIECES_PER_WINDOW = 2  # short pieces take fewer steps, and cover more subjects
CHAT_SHARE = 4  # one piece in so many
BATCH_PIECES = 64
HEADROOM = 1.25  # over the weights, for the KV cache and the activations


def write_text(
    model: Model, tokenizer: Tokenizer, count: int, length: int, seed: int, option: str
) -> Tensor:
    """[count, length] tokens, without the tokenizer's opening."""
    has_bfloat16 = model.device != "cpu" and torch.cuda.is_bf16_supported()
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32  # most CPUs are slow in 16 bits
    _check_memory(model, dtype, option)
    piece_length = -(-length // PIECES_PER_WINDOW)
    with torch.random.fork_rng([] if model.device == "cpu" else [model.device]):
        torch.manual_seed(seed)
        batches = _prompts(model, tokenizer, count * PIECES_PER_WINDOW, piece_length)
        start = len(tokenizer.opening)
        steps = sum(start + piece_length - prompts.shape[1] for prompts in batches)
        with model.whole(dtype), progress("Writing text", steps) as advance:
            pieces = [_continue(model, each, start + piece_length, advance) for each in batches]
    return torch.cat(pieces)[:, start:].reshape(count, -1)[:, :length]


def _check_memory(model: Model, dtype: torch.dtype, option: str) -> None:
    weights = sum(map(math.prod, model.weights.shapes.values())) * dtype.itemsize
    if (needed := int(weights * HEADROOM)) > (free := free_bytes(model.device)):
        raise NVFP4Error(
            f"To write its own text, the whole model must fit in memory: it needs about "
            f"{decimal(needed)} on the {model.device} device, where {decimal(free)} is free. Give "
            f"a text file with {option}, which needs room for only one block at a time."
        )


def _prompts(model: Model, tokenizer: Tokenizer, count: int, piece_length: int) -> list[Tensor]:
    """Batches of prompts; those in one batch are of one length."""
    chat = tokenizer.chat_opening()
    chats = count // CHAT_SHARE if chat and len(chat) <= piece_length // 2 else 0
    words = [token for token in tokenizer.ordinary_tokens() if token < model.vocabulary]
    starts = torch.randint(len(words), (count - chats,)).tolist()
    kinds = [[words[start]] for start in starts], [chat or []] * chats
    return [
        batch
        for prompts in filter(None, kinds)
        for batch in torch.tensor([tokenizer.opening + p for p in prompts]).split(BATCH_PIECES)
    ]


def _continue(model: Model, prompts: Tensor, length: int, advance: Callable[[int], None]) -> Tensor:
    """It writes on past the end of a text, as the next one would follow in training."""

    def report(_: Tensor, scores: Tensor) -> Tensor:
        advance(1)
        return scores

    prompts = prompts.to(model.device)
    model.module.generation_config = GenerationConfig(do_sample=True, top_k=0, use_cache=True)
    written = model.module.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=length - prompts.shape[1],
        logits_processor=[report],
    )
    return written.cpu()
