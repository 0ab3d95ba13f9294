"""The original model, ready to run; the text to run it on; and what can be learnt from the two."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.names import is_head, is_token_table
from weight_tools.calibration.blockwise import Model, Streamer
from weight_tools.calibration.gptq import BlockSequence
from weight_tools.calibration.sensitivity import measure_harm
from weight_tools.calibration.text import text_windows
from weight_tools.model.original import Original
from weight_tools.model.weights import Weights
from weight_tools.storage.reader import Reader
from weight_tools.terminal import first_few

TOKENS_PER_CHANNEL = 32  # of the hidden size: a wider layer has more statistics to estimate
MOST_TOKENS = 65536


class Calibrator:
    def __init__(
        self,
        original: Original,
        reader: Reader,
        device: str,
        path: Path | None,
        tokens: int | None,
        seed: int,
        columns: Sequence[str] = (),
    ) -> None:
        model = Model(Weights.of_original(original, reader), device)
        tokens = tokens or min(TOKENS_PER_CHANNEL * model.hidden_size, MOST_TOKENS)
        self._streamer = Streamer(model)
        self.windows = text_windows(model, path, tokens, seed, "--calibration", columns)
        # Each device samples its own text from a seed, and any of those may finish another's work.
        content = self.windows.tolist() if path else [seed, *self.windows.shape]
        self.text_name = hashlib.sha256(str(content).encode()).hexdigest()
        self.warnings: list[str] = []
        if 2 * self.windows.numel() < tokens:
            self.warnings.append(
                f"{path} gave only {self.windows.numel()} of the {tokens} tokens wanted. A longer "
                "text, or none, may give a more accurate model."
            )

    def harm(self) -> dict[str, float]:
        return measure_harm(self._streamer, self.windows)

    def gptq(self, layers: list[str], draft: Path, form: Format) -> BlockSequence:
        sequence = BlockSequence(self._streamer, self.windows, layers, draft, form)
        outside = [layer for layer in layers if layer not in sequence]
        if unused := [n for n in outside if not is_head(n) and not is_token_table(n)]:
            self.warnings.append(
                f"No text passes through {first_few(unused)}, so search was used there."
            )
        return sequence
