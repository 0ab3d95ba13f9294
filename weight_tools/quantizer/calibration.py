"""The original model, ready to run, and the text to run it on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from weight_tools.folder.reader import Reader
from weight_tools.model.original import Original
from weight_tools.runner.model import Model
from weight_tools.runner.stream import Streamer
from weight_tools.runner.weights import Weights
from weight_tools.text.windows import text_windows

TOKENS_PER_CHANNEL = 32  # of the hidden size: a wider layer has more statistics to estimate
MOST_TOKENS = 65536


@dataclass(frozen=True)
class Calibration:
    streamer: Streamer
    windows: Tensor
    warnings: list[str]

    @classmethod
    def prepare(
        cls,
        original: Original,
        reader: Reader,
        device: str,
        text: Path | None,
        tokens: int | None,
        seed: int,
    ) -> Self:
        model = Model(Weights.of_original(original, reader), device)
        tokens = tokens or min(TOKENS_PER_CHANNEL * model.hidden_size, MOST_TOKENS)
        streamer = Streamer(model)
        windows = text_windows(model, text, tokens, seed, "--calibration")
        shortfall = (
            f"{text} gave only {windows.numel()} of the {tokens} tokens wanted. A longer text, or "
            "none, may give a more accurate model."
        )
        return cls(streamer, windows, [shortfall] if 2 * windows.numel() < tokens else [])

    @property
    def digest(self) -> str:
        """Tells one text from another."""
        return hashlib.sha256(str(self.windows.tolist()).encode()).hexdigest()[:8]
