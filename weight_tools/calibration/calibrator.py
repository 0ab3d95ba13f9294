"""The original model, ready to run; the text to run it on; and what can be learnt from the two."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from torch import nn

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.names import is_head, is_token_table
from nvfp4_linear.messages import first_few
from weight_tools.calibration.blockwise import Model, Streamer
from weight_tools.calibration.gptq import BlockSequence
from weight_tools.calibration.ranges import Ranges
from weight_tools.calibration.sensitivity import measure_channels, measure_harm
from weight_tools.calibration.smoothing import BlockSmoother
from weight_tools.calibration.text import text_windows
from weight_tools.model.original import Original
from weight_tools.model.weights import Weights
from weight_tools.storage.reader import Reader
from weight_tools.terminal import progress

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
        self._streamer, self._original = Streamer(model), original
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

    def scales(
        self, layers: Collection[str], attentions: Collection[str]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Smooth the original for `layers`; give their input scales and `attentions`' KV scales."""
        streamer, model, ranges = self._streamer, self._streamer.model, Ranges()
        sensitivities = measure_channels(streamer, self.windows) if layers else {}
        batches, original = streamer.start(self.windows), self._original
        with progress("Calibrating scales", len(model.blocks), "block") as advance:
            for block in range(len(model.blocks)):
                with model.loaded(block):
                    linears = _among(model.linears(block), layers)
                    # MXFP4 keeps every value only as long as its columns are not rescaled.
                    if free := [layer for layer in linears if not original.is_mxfp4(layer)]:
                        smoother = BlockSmoother(
                            streamer, block, free, original.specs, original.smoothing
                        )
                        smoother.run(batches, sensitivities)
                    caches = _among(model.parents(block), attentions)
                    with ranges.of_inputs(linears), ranges.of_caches(caches):
                        streamer.advance(block, batches)
                advance(1, model.block_name(block))
        with ranges.of_inputs(outer := _among(model.outer_linears(), layers)):
            for batch in batches if outer else ():
                streamer.logits(batch)
        inputs = ranges.input_scales()
        unreached = {
            "input scale": [n for n in layers if n not in inputs and not is_token_table(n)],
            "KV scales": [name for name in attentions if not ranges.has_cache(name)],
        }
        self.warnings += [
            f"No text passes through {first_few(names)}, so those have no {scales}."
            for scales, names in unreached.items()
            if names
        ]
        return inputs, ranges.kv_scales()

    def gptq(self, layers: list[str], draft: Path, form: Format) -> BlockSequence:
        sequence = BlockSequence(self._streamer, self.windows, layers, draft, form)
        outside = [layer for layer in layers if layer not in sequence]
        if unused := [n for n in outside if not is_head(n) and not is_token_table(n)]:
            self.warnings.append(
                f"No text passes through {first_few(unused)}, so search was used there."
            )
        return sequence


def _among(modules: Mapping[str, nn.Module], names: Collection[str]) -> dict[str, nn.Module]:
    return {name: module for name, module in modules.items() if name in names}
