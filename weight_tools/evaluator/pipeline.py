"""Run an original and a quantized model on the same text, a block at a time, and compare them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from weight_tools.device import best_device, explaining_gpu_failures
from weight_tools.evaluator.precision import at_precision
from weight_tools.evaluator.scores import Scores, compare, predictions, surprise
from weight_tools.folder.source import Source
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.model.settings import setting as config_setting
from weight_tools.runner.model import Model
from weight_tools.runner.stream import Streamer
from weight_tools.runner.weights import Weights
from weight_tools.terminal import progress
from weight_tools.text.windows import text_windows

TEXT_SEED = 2**32 - 1  # above every --seed of `quantize`, so never the text that calibrated


@dataclass(frozen=True)
class Report:
    original: str
    quantized: str
    format: str
    device: str
    text: str | None  # None if the original wrote it
    windows: int
    window_tokens: int
    original_perplexity: float
    activations: dict[str, Scores]


def evaluate_checkpoint(
    original: str, quantized: str, text: Path | None, tokens: int, settings: Sequence[str]
) -> Report:
    """`original` and `quantized` are folders or hub names."""
    original_weights = _original_weights(Source.find(original))
    checkpoint = Checkpoint.open(Source.find(quantized))
    checkpoint.check()
    quantized_weights = Weights.of_checkpoint(checkpoint)
    _check_kinship(original_weights, quantized_weights)
    device = best_device()
    with explaining_gpu_failures("evaluate"):
        model = Model(original_weights, device)
        windows = text_windows(model, text, tokens, TEXT_SEED, "--text")
        streamers = Streamer(model), Streamer(Model(quantized_weights, device))
        perplexity, scores = _measure(*streamers, windows, settings, checkpoint)
    return Report(
        original=original,
        quantized=quantized,
        format=checkpoint.format.name,
        device=device,
        text=None if text is None else str(text),
        windows=windows.shape[0],
        window_tokens=windows.shape[1],
        original_perplexity=perplexity,
        activations=scores,
    )


def _original_weights(source: Source) -> Weights:
    try:
        config = OriginalConfig(source.folder)
    except NVFP4Error as error:
        cause = str(error).partition(". ")[0]
        raise NVFP4Error(
            f"{cause}. Name the original model first, and its NVFP4 checkpoint second."
        ) from None
    reader = source.reader()
    return Weights.of_original(Original.from_stored(config, reader.specs), reader)


def _check_kinship(original: Weights, quantized: Weights) -> None:
    differences = [
        f"{name} is shaped {list(shape)} in one and {list(quantized.shapes[name])} in the other"
        for name, shape in original.shapes.items()
        if quantized.shapes.get(name, shape) != shape
    ]
    first, second = (
        config_setting(w.config, "num_hidden_layers", "n_layer") for w in (original, quantized)
    )
    if first != second:
        differences.append(f"one has {first} blocks and the other {second}")
    if differences:
        raise NVFP4Error(
            f"{original.folder} and {quantized.folder} are different models: {differences[0]}. "
            "Give the model that the checkpoint was made from."
        )


def _measure(
    original: Streamer,
    quantized: Streamer,
    windows: Tensor,
    settings: Sequence[str],
    checkpoint: Checkpoint,
) -> tuple[float, dict[str, Scores]]:
    """The original's perplexity, and each setting's scores."""
    expected = original.start(windows)
    found = {setting: quantized.start(windows) for setting in settings}
    surprises, rows = [], {setting: list[Tensor]() for setting in settings}
    steps = len(original.model.blocks) + len(quantized.model.blocks) + len(expected)
    with progress(f"Evaluating on {original.model.device}", steps) as advance:
        for block in range(len(original.model.blocks)):
            with original.model.loaded(block):
                original.advance(block, expected)
            advance(1)
        for block in range(len(quantized.model.blocks)):
            with quantized.model.loaded(block):
                for setting, batches in found.items():
                    with at_precision(quantized.model.linears(block), checkpoint, setting):
                        quantized.advance(block, batches)
            advance(1)
        for at, batch in enumerate(expected):
            truth = predictions(original.logits(batch))
            surprises.append(surprise(truth, batch.tokens))
            for setting, batches in found.items():
                guess = predictions(quantized.logits(batches[at]))
                rows[setting].append(compare(truth, guess, batch.tokens))
            advance(1)
    perplexity = float(torch.cat(surprises).double().mean().exp())
    return perplexity, {setting: Scores.of(torch.cat(parts)) for setting, parts in rows.items()}
