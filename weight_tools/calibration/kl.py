"""Run an original and a quantized model on one text: KL, top-1 agreement and perplexity."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nvfp4_linear.backends.reference import rounded_tokens, rounded_weight
from nvfp4_linear.calibration.hooks import on_input
from nvfp4_linear.checkpoint.scheme import W4A4, Storage
from nvfp4_linear.checkpoint.settings import setting as config_setting
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.format import BLOCK, E2M1_MAX, decode_e4m3, encode_e4m3, round_to_e2m1
from nvfp4_linear.precision import settle
from weight_tools.calibration.blockwise import Model, Streamer
from weight_tools.calibration.text import text_windows
from weight_tools.gpu.device import best_device, explaining_gpu_failures
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.model.weights import Weights
from weight_tools.storage.source import Source
from weight_tools.terminal import progress

STATIC = "fp4-static"  # the setting in which the stored input scales are used
TEXT_SEED = 2**32 - 1  # above every --seed of `quantize`, so never the text that calibrated


@dataclass(frozen=True)
class Scores:
    kl: float  # KL(original || quantized), in nats a token
    kl_error: float | None  # its standard error over the windows; None for a single window
    top1_agreement: float
    perplexity: float

    @classmethod
    def of(cls, windows: Tensor) -> Self:
        """From the rows that `compare` gave."""
        kl, agreement, surprise = windows.double().mean(dim=0)
        error = float(windows[:, 0].std()) / len(windows) ** 0.5 if len(windows) > 1 else None
        return cls(float(kl), error, float(agreement), float(surprise.exp()))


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
    has_head: bool = True  # if not, the embeddings stood in for one


def evaluate_checkpoint(
    original: str,
    quantized: str,
    text: Path | None,
    tokens: int,
    settings: Sequence[str],
    columns: Sequence[str] = (),
) -> Report:
    """`original` and `quantized` are folders or hub names."""
    original_weights = _original_weights(Source.find(original))
    checkpoint = Checkpoint.open(Source.find(quantized))
    checkpoint.check()
    if STATIC in settings and not any(x.scheme == W4A4 for x in checkpoint.layers.values()):
        raise NVFP4Error(
            f"{quantized} has no input scales, which {STATIC} needs. Make it with "
            "`weight_tools quantize --activations fp4`."
        )
    quantized_weights = Weights.of_checkpoint(checkpoint)
    _check_kinship(original_weights, quantized_weights)
    device = best_device()
    with explaining_gpu_failures("evaluate"):
        first = Streamer(Model(original_weights, device))
        windows = text_windows(first.model, text, tokens, TEXT_SEED, "--text", columns)
        second = Streamer(Model(quantized_weights, device))
        perplexity, scores = _measure(first, second, windows, settings, checkpoint)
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
        has_head=first.model.has_head,
    )


def _original_weights(source: Source) -> Weights:
    try:
        config = OriginalConfig(source.folder, source.config_file)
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
            advance(1, original.model.block_name(block))
        for block in range(len(quantized.model.blocks)):
            with quantized.model.loaded(block):
                for setting, batches in found.items():
                    with _at_precision(quantized.model.linears(block), checkpoint, setting):
                        quantized.advance(block, batches)
            advance(1, quantized.model.block_name(block))
        for at, batch in enumerate(expected):
            truth = predictions(original.logits(batch))
            surprises.append(surprise(truth, batch.tokens))
            for setting, batches in found.items():
                with _at_precision(quantized.model.outer_linears(), checkpoint, setting):
                    guess = predictions(quantized.logits(batches[at]))
                rows[setting].append(compare(truth, guess, batch.tokens))
            advance(1, "the output head")
    perplexity = float(torch.cat(surprises).double().mean().exp())
    return perplexity, {setting: Scores.of(torch.cat(parts)) for setting, parts in rows.items()}


@contextmanager
def _at_precision(
    linears: Mapping[str, nn.Linear], checkpoint: Checkpoint, activations: str
) -> Iterator[None]:
    """Round as the reference backend does, in the NVFP4 layers. Overwrites their weights."""
    stored = {name for name, x in checkpoint.layers.items() if x.scheme.storage == Storage.NVFP4}
    nvfp4 = {name: layer for name, layer in linears.items() if name in stored}
    for name, layer in nvfp4.items():
        weight = checkpoint.nvfp4(name).to(layer.weight.device)
        layer.weight.copy_(rounded_weight(weight, activations))

    setting = settle(activations, checkpoint.index.activations)
    scales = {
        name: float(checkpoint.input_scale(name) or checkpoint.input_scale_of_peers(name))
        for name in nvfp4
        if activations == STATIC and checkpoint.layers[name].scheme == W4A4
    }

    def round_input(name: str, x: Tensor) -> Tensor:
        if activations == STATIC:
            return round_static(x, scales[name]) if name in scales else x
        return rounded_tokens(x.reshape(-1, x.shape[-1]), setting).reshape(x.shape)

    with on_input(nvfp4, round_input):
        yield


def round_static(x: Tensor, scale: float) -> Tensor:
    """Float32 x [..., K] as other engines round it in a W4A4 layer: under its stored input scale.

    A block that is too small for E4M3 becomes zeros.
    """
    columns = x.shape[-1]
    blocks = (pad(x, (0, -columns % BLOCK)) if columns % BLOCK else x).unflatten(-1, (-1, BLOCK))
    magnitudes = blocks.abs()
    largest = magnitudes.amax(dim=-1, keepdim=True)
    steps = decode_e4m3(encode_e4m3(largest / (E2M1_MAX * scale))).mul_(scale)
    codes = round_to_e2m1(magnitudes.div_(steps.clamp(min=torch.finfo(torch.float32).tiny)))
    return codes.mul_(steps).copysign_(blocks).flatten(-2)[..., :columns]


def predictions(logits: Tensor) -> Tensor:
    """Log-probabilities at each position that has a next token."""
    return logits[:, :-1].log_softmax(dim=-1)


def surprise(predicted: Tensor, tokens: Tensor) -> Tensor:
    """Each window's mean negative log-probability."""
    following = tokens[:, 1:, None].to(predicted.device)
    return -predicted.gather(-1, following).mean(dim=(1, 2))


def compare(original: Tensor, quantized: Tensor, tokens: Tensor) -> Tensor:
    """A row for each window: its mean KL, agreement and surprise."""
    probabilities = original.exp()
    terms = (original - quantized).mul_(probabilities).masked_fill_(probabilities == 0, 0)
    agrees = original.argmax(dim=-1) == quantized.argmax(dim=-1)
    means = terms.sum(dim=-1).mean(dim=1), agrees.float().mean(dim=1), surprise(quantized, tokens)
    return torch.stack(means, dim=1).cpu()
