"""The text for a run, as windows of tokens that are all of one length."""

from pathlib import Path

import torch
from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from weight_tools.runner.model import Model
from weight_tools.text.documents import read_documents
from weight_tools.text.tokenizer import Tokenizer
from weight_tools.text.writing import write_text

WINDOW = 512
FEWEST_TOKENS = 16
CHARACTERS_PER_TOKEN = 64  # of a large file, about 16 times the text needed is read to choose from


def text_windows(model: Model, path: Path | None, tokens: int, seed: int, option: str) -> Tensor:
    """[windows, length] tokens from a file, or else written by the model from `seed`.

    A file may give fewer than `tokens`. `option` is the one that names a file, for errors.
    """
    tokenizer = Tokenizer(model.weights.folder)
    length = min(WINDOW, tokens, model.context or WINDOW)
    count, body = -(-tokens // length), length - len(tokenizer.opening)
    if path is None:
        windows = write_text(model, tokenizer, count, body, seed, option)
    else:
        windows = _read_text(path, tokenizer, count, body)
    if (largest := int(windows.max())) >= model.vocabulary:
        raise NVFP4Error(
            f"The tokenizer in {model.weights.folder} gave token {largest}, but the model knows "
            f"only {model.vocabulary}. Put the model's own tokenizer there."
        )
    opening = torch.tensor(tokenizer.opening, dtype=torch.long)
    return torch.cat([opening.expand(len(windows), -1), windows], dim=1)


def _read_text(path: Path, tokenizer: Tokenizer, count: int, length: int) -> Tensor:
    """Join the documents, cut them into windows, and take `count` of those at even steps."""
    documents = read_documents(path, count * length * CHARACTERS_PER_TOKEN)
    tokens = torch.tensor([token for each in documents for token in tokenizer.encode(each)])
    if len(tokens) < FEWEST_TOKENS:
        raise NVFP4Error(
            f"{path} holds only {len(tokens)} tokens; expected thousands. Give a longer text."
        )
    length = min(length, len(tokens))
    windows = tokens.unfold(0, length, length)
    count = min(count, len(windows))
    return windows[torch.arange(count) * len(windows) // count]
