"""The text for a run, as windows of tokens: from a file, or sampled from the model itself.

Most sampled pieces start from one random token, which spreads them over many subjects. If the model
has a chat template, the rest start where a user would speak, so that it writes both sides.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal
from torch import Tensor
from transformers import GenerationConfig

from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.blockwise import Model
from weight_tools.calibration.documents import read_documents
from weight_tools.calibration.skeleton import blaming_the_config, cannot_run
from weight_tools.calibration.tokenizer import Tokenizer
from weight_tools.gpu.device import free_bytes
from weight_tools.terminal import Advance, progress

WINDOW = 512
FEWEST_TOKENS = 16
CHARACTERS_PER_TOKEN = 64  # of a large file, about 16 times the text needed is read to choose from
MOST_CHARACTERS = 2**25  # which is 8 for each of the most tokens that may be asked for
PIECES_PER_WINDOW = 2  # short pieces take fewer steps, and cover more subjects
CHAT_SHARE = 4  # one piece in so many
BATCH_PIECES = 64
HEADROOM = 1.25  # over the weights, for the KV cache and the activations


def text_windows(
    model: Model,
    path: Path | None,
    tokens: int,
    seed: int,
    option: str,
    columns: Sequence[str] = (),
) -> Tensor:
    """[windows, length] tokens from a data set, or else written by the model from `seed`.

    A file may give fewer than `tokens`. `option` is the one that names a file, for errors.
    """
    tokenizer = Tokenizer(model.weights.folder)
    length = min(WINDOW, tokens, _context(model))
    count, body = -(-tokens // length), length - len(tokenizer.opening)
    if path is None:
        _check_room_for_states(model, count * length)
        windows = _write_text(model, tokenizer, count, body, seed, option)
    else:
        windows = _read_text(path, columns, tokenizer, count, body)
        _check_room_for_states(model, windows.numel())
    if (largest := int(windows.max())) >= model.vocabulary:
        raise NVFP4Error(
            f"The tokenizer in {model.weights.folder} gave token {largest}, but the model knows "
            f"only {model.vocabulary}. Put the model's own tokenizer there."
        )
    opening = torch.tensor(tokenizer.opening, dtype=torch.long)
    return torch.cat([opening.expand(len(windows), -1), windows], dim=1)


def _context(model: Model) -> int:
    context = model.context or WINDOW
    if type(context) is not int or context < FEWEST_TOKENS:
        reason = f"its config.json gives a context of {context!r:.40} tokens, below {FEWEST_TOKENS}"
        raise cannot_run(model.weights, reason)
    return context


def _check_room_for_states(model: Model, tokens: int) -> None:
    """Any run holds at least two hidden states for each token, on the CPU."""
    needed = 2 * tokens * model.hidden_size * torch.float32.itemsize
    if needed > (free := psutil.virtual_memory().available):
        raise NVFP4Error(
            f"The hidden states of {tokens:,} tokens need {decimal(needed)} of RAM, and "
            f"{decimal(free)} is free. Ask for fewer tokens."
        )


def _read_text(
    path: Path, columns: Sequence[str], tokenizer: Tokenizer, count: int, length: int
) -> Tensor:
    """Join the documents, cut them into windows, and take `count` of those at even steps."""
    characters = min(count * length * CHARACTERS_PER_TOKEN, MOST_CHARACTERS)
    documents = read_documents(path, characters, columns)
    tokens = torch.tensor([token for each in documents for token in tokenizer.encode(each)])
    if len(tokens) < FEWEST_TOKENS:
        raise NVFP4Error(
            f"{path} holds only {len(tokens)} tokens; expected thousands. Give a longer text."
        )
    length = min(length, len(tokens))
    windows = tokens.unfold(0, length, length)
    count = min(count, len(windows))
    return windows[torch.arange(count) * len(windows) // count]


def _write_text(
    model: Model, tokenizer: Tokenizer, count: int, length: int, seed: int, option: str
) -> Tensor:
    """[count, length] tokens, without the tokenizer's opening."""
    if not model.has_head:
        raise NVFP4Error(
            f"{model.weights.folder} has no output head, so it cannot write its own text. Give a "
            f"text file with {option}."
        )
    has_bfloat16 = model.device != "cpu" and torch.cuda.is_bf16_supported()
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32  # most CPUs are slow in 16 bits
    _check_memory(model, dtype, option)
    piece_length = -(-length // PIECES_PER_WINDOW)
    with torch.random.fork_rng([] if model.device == "cpu" else [model.device]):
        torch.manual_seed(seed)
        batches = _prompts(model, tokenizer, count * PIECES_PER_WINDOW, piece_length)
        start = len(tokenizer.opening)
        tokens = sum(len(each) * (start + piece_length - each.shape[1]) for each in batches)
        with model.whole(dtype), progress("Writing text", tokens, "token") as advance:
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


def _continue(model: Model, prompts: Tensor, length: int, advance: Advance) -> Tensor:
    """It writes on past the end of a text, as the next one would follow in training."""

    def report(_: Tensor, scores: Tensor) -> Tensor:
        advance(len(scores))
        return scores

    prompts = prompts.to(model.device)
    writer = model.language_model
    writer.generation_config = GenerationConfig(do_sample=True, top_k=0, use_cache=True)
    with blaming_the_config(model.weights):  # the KV cache depends on more of it
        written = writer.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=length - prompts.shape[1],
            logits_processor=[report],
        )
    return written.cpu()
