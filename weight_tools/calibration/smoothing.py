"""Even out the channels of each layer's input, so that FP4 rounds them better (as in SmoothQuant).

Channel j of an input is divided by s[j], and column j of the layers that read it is multiplied by
s[j]. The division is folded into the norm or the linear that makes the input, so no engine needs to
know. A block's rounding error grows with its x / s, and costs each channel by its gradient g times
s, so the KL is least near s^4 = E[x^2] / E[g^2]. The same holds for the weights' rounding.

A fold is kept only if the block's outputs stay as they were, so none rests on knowing a model.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nvfp4_linear.calibration.hooks import on_input, on_output
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.headers import Spec
from weight_tools.calibration.blockwise import Batch, Streamer
from weight_tools.model.smoothing import Smoothing

MOST_BATCHES = 4  # for the channels' mean squares, which settle quickly
EXPONENT = 0.22  # a little under 1/4, which would suit channels that are alike in every token
MOST_FACTOR = 32  # either way, so that rows and norms stay well within their types' ranges
TOLERANCE = 1e-3  # of what the block adds to each token
GAIN = 2**10  # of a fold on trial, so that it meets any clamp, however seldom the text does
# The sibling whose output channels reach a layer's input only scaled or mixed over the tokens.
_MAKERS = {"o_proj": "v_proj", "out_proj": "v_proj", "down_proj": "up_proj", "w2": "w3"}


class _Fold(NamedTuple):
    maker: nn.Module
    readers: list[nn.Linear]
    factors: Tensor  # one for each of the maker's channels
    spread: Tensor  # which of those each column of the readers holds


class _Channels(NamedTuple):
    """Of a layer's input."""

    energy: Tensor  # mean squares, less each window's first token, which may be an attention sink
    peaks: Tensor  # largest magnitudes, over all the tokens
    sensitivity: Tensor  # as `measure_channels` gives it


class BlockSmoother:
    """Changes a loaded block in place, and notes the changes in `smoothing`."""

    def __init__(
        self,
        streamer: Streamer,
        block: int,
        layers: Collection[str],
        specs: Mapping[str, Spec],
        smoothing: Smoothing,
    ) -> None:
        self._streamer, self._block = streamer, block
        self._specs, self._smoothing = specs, smoothing
        self._names = streamer.model.holders(block)
        linears = streamer.model.linears(block)
        self._linears = {n: x for n, x in linears.items() if n in layers and not expert_of(n)}

    def run(self, batches: list[Batch], sensitivities: Mapping[str, Tensor]) -> None:
        seen = self._channels(batches[:: -(-len(batches) // MOST_BATCHES)], sensitivities)
        expected, norms = self._trace(batches[0])
        folds = [*self._into_norms(norms, seen), *self._into_linears(seen)]
        for fold in folds:
            # Some norms, such as Gemma's, multiply by 1 + weight.
            for offset in (0,) if isinstance(fold.maker, nn.Linear) else (0, 1):
                if self._try(fold, offset, batches[0], expected):
                    break

    def _channels(
        self, batches: list[Batch], sensitivities: Mapping[str, Tensor]
    ) -> dict[str, _Channels]:
        means: dict[str, list[Tensor]] = defaultdict(list)
        peaks: dict[str, list[Tensor]] = defaultdict(list)

        def add(layer: str, x: Tensor) -> None:
            if x.shape[:-1].numel() == batch.tokens.numel():
                x = x.reshape(*batch.tokens.shape, -1)
                means[layer].append(x[:, 1:].square().mean(dim=(0, 1)))
                peaks[layer].append(x.abs().amax(dim=(0, 1)))

        with on_input(self._linears, add):
            for batch in batches:
                self._streamer.output(self._block, batch)
        return {
            n: _Channels(torch.stack(means[n]).mean(0), torch.stack(peaks[n]).amax(0), gradients)
            for n, gradients in sensitivities.items()
            if n in means
        }

    def _trace(self, batch: Batch) -> tuple[list[Tensor], dict[str, list[str]]]:
        """The block's outputs, and all the modules with weights that read each norm's."""
        modules = {name: module for module, name in self._names.items()}
        norms = {n: m for n, m in modules.items() if len(self._shape(f"{n}.weight")) == 1}
        inputs: list[tuple[str, Tensor]] = []
        outputs: dict[str, Tensor] = {}
        with (
            on_input(modules, lambda name, x: inputs.append((name, x))),
            on_output(norms, lambda name, _, y: outputs.update({name: y})),
        ):
            expected = self._streamer.outputs(self._block, batch)
        return expected, {
            norm: [name for name, x in inputs if _memory(x) == _memory(y)]
            for norm, y in outputs.items()
            if isinstance(y, Tensor)
        }

    def _into_norms(
        self, norms: Mapping[str, list[str]], seen: Mapping[str, _Channels]
    ) -> Iterator[_Fold]:
        modules = {name: module for module, name in self._names.items()}
        for norm, readers in norms.items():
            shape = self._shape(f"{norm}.weight")
            if readers and all(n in seen and seen[n].energy.shape == shape for n in readers):
                linears = [self._linears[name] for name in dict.fromkeys(readers)]
                yield _fold(modules[norm], linears, seen[readers[0]], torch.arange(shape[0]))

    def _into_linears(self, seen: Mapping[str, _Channels]) -> Iterator[_Fold]:
        config = self._streamer.model.module.config.get_text_config()
        for layer in seen:
            parent, _, leaf = layer.rpartition(".")
            if (maker := self._linears.get(f"{parent}.{_MAKERS.get(leaf)}")) is None:
                continue
            rows, columns = maker.out_features, len(seen[layer].energy)
            # Several heads may share one head of V.
            head = rows if rows == columns else columns // getattr(config, "num_attention_heads", 1)
            if head and not rows % head and not columns % rows:
                spread = torch.arange(rows).view(-1, head).repeat_interleave(columns // rows, dim=0)
                yield _fold(maker, [self._linears[layer]], seen[layer], spread.flatten())

    def _try(self, fold: _Fold, offset: int, batch: Batch, expected: list[Tensor]) -> bool:
        maker, factors = self._names[fold.maker], fold.factors
        weight, bias = fold.maker.get_parameter("weight"), fold.maker._parameters.get("bias")
        if weight.ndim == 2:
            divided = weight / factors.unsqueeze(1)
        else:  # the factors follow the norm's rounding, which then costs nothing
            divided = self._as_stored(f"{maker}.weight", (weight + offset) / factors - offset)
            factors = (weight + offset) / (divided.float() + offset)
            is_usable = factors.isfinite() & (factors > 0)
            divided, factors = divided.float().where(is_usable, weight), factors.where(is_usable, 1)
        changes: dict[Tensor, Tensor] = {weight: divided}
        changes |= {} if bias is None else {bias: bias / factors}
        trial = {parameter: values * GAIN for parameter, values in changes.items()}
        trial[weight] += offset * (GAIN - 1)
        for reader in fold.readers:
            changes[reader.weight] = reader.weight * factors[fold.spread]
            trial[reader.weight] = changes[reader.weight] / GAIN
        before = {parameter: parameter.data for parameter in changes}
        _assign(trial)
        if not self._gives(batch, expected):
            _assign(before)
            return False

        _assign(changes)
        for reader in fold.readers:
            self._smoothing.columns[f"{self._names[reader]}.weight"] = factors[fold.spread].cpu()
        for name, parameter in fold.maker.named_parameters(maker, recurse=False):
            if parameter.ndim == 1:
                self._smoothing.vectors[name] = self._as_stored(name, parameter.data).cpu()
            else:
                self._smoothing.rows[name] = factors.cpu()
        return True

    def _gives(self, batch: Batch, expected: list[Tensor]) -> bool:
        (found, hidden), *rest = zip(
            self._streamer.outputs(self._block, batch), expected, strict=True
        )
        added = (hidden - batch.hidden.to(hidden.device)).norm(dim=-1)
        room = TOLERANCE * (added + TOLERANCE * hidden.norm(dim=-1))
        is_same = bool(((found - hidden).norm(dim=-1) <= room).all())
        return is_same and all((x - y).norm() <= TOLERANCE * y.norm() for x, y in rest)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._specs[name].shape if name in self._specs else ()

    def _as_stored(self, name: str, values: Tensor) -> Tensor:
        return values.to(self._specs[name].dtype)


def _fold(maker: nn.Module, readers: list[nn.Linear], seen: _Channels, spread: Tensor) -> _Fold:
    # Summed on the CPU, where the order of the sum is fixed.
    x, g = (torch.bincount(spread, each.cpu()) for each in (seen.energy, seen.sensitivity))
    logs = (x / g).log() * EXPONENT
    is_live = logs.isfinite()
    factors = (logs - logs[is_live].mean()).where(is_live, 0).exp().float()
    # No channel may outgrow the input's peak, which sets its input scale and must fit float16.
    least = (seen.peaks / seen.peaks.max()).nan_to_num(0).cpu()
    factors = factors.scatter_reduce(0, spread, least, "amax").clamp(1 / MOST_FACTOR, MOST_FACTOR)
    return _Fold(maker, readers, factors.to(seen.energy), spread.to(seen.energy.device))


def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, data in values.items():
        parameter.data = data


def _memory(x: Tensor) -> int:
    """Equal for a tensor and its views."""
    return x.untyped_storage().data_ptr()
