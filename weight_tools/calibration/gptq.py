"""GPTQ over a whole model. Each block is quantized when the first of its layers is asked for.

Within a block it goes a site at a time, and each site sees the errors of all before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.layer import Parts, recognize
from nvfp4_linear.checkpoint.names import fused_group
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.quantize import absmax, global_scale_for
from nvfp4_linear.quantize.gptq import quantize_gptq
from nvfp4_linear.quantize.moments import Moments
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.calibration.blockwise import Batch, StopForward, Streamer
from weight_tools.calibration.hooks import on_input
from weight_tools.calibration.sites import OUTPUT, Site, block_points, find_sites
from weight_tools.storage.reader import Reader

HEADROOM = 2  # in the global scale, because corrections and the scale search both reach upwards
HESSIAN_BYTES = 4 * 10**9  # for the experts that are gathered in one pass over the text


class BlockSequence:
    """Ask for layers in the order of their blocks.

    A resumed job skips those that it has written to `draft`, in the format `form`. The text is then
    taken through them as they are stored, so the result is that of a job that never stopped.
    """

    def __init__(
        self, streamer: Streamer, windows: Tensor, layers: Iterable[str], draft: Path, form: Format
    ) -> None:
        self._streamer, self._draft, self._format = streamer, draft, form
        self._layers, model = set(layers), streamer.model
        self._block_of = {
            layer: block for block in range(len(model.blocks)) for layer in model.linears(block)
        }
        self._original, self._quantized = streamer.start(windows), streamer.start(windows)
        self._next = 0
        self._ready: dict[str, NVFP4Weight] = {}

    def __contains__(self, layer: str) -> bool:
        """False for a layer that the model's predictions do not use, such as a draft head's."""
        return layer in self._block_of

    def block_name(self, layer: str) -> str | None:
        return self._streamer.model.block_name(self._block_of[layer]) if layer in self else None

    def weight(self, layer: str) -> NVFP4Weight:
        while self._next <= self._block_of[layer]:
            with self._streamer.model.loaded(self._next):
                block = BlockQuantizer(self._streamer, self._next, self._layers)
                if self._next == self._block_of[layer]:
                    self._ready = block.run(self._original, self._quantized)
                else:
                    block.replay(self._original, self._quantized, self._written(block.layers))
            self._next += 1
        return self._ready.pop(layer)

    def _written(self, layers: Iterable[str]) -> dict[str, NVFP4Weight]:
        draft = Reader(self._draft)
        weights = {}
        for layer in layers:
            parts = Parts(*(f"{layer}.{name}" for name in self._format.names[:3]))
            stored = recognize(layer, parts, draft.specs, (), self._format.in_features(layer))
            weights[layer] = stored.nvfp4(draft.read)
        return weights


class BlockQuantizer:
    """For a block that is loaded. It is left holding its rounded weights."""

    def __init__(self, streamer: Streamer, block: int, layers: set[str]) -> None:
        model = streamer.model
        self._streamer, self._block, self._device = streamer, block, model.device
        self._linears = {n: each for n, each in model.linears(block).items() if n in layers}
        self._points = block_points(model.blocks[block], self._linears)
        largest: dict[str, list[Tensor]] = defaultdict(list)
        for layer, linear in self._linears.items():
            largest[fused_group(layer)].append(absmax(linear.weight, f"{layer}.weight"))
        self._global_scales = {
            group: global_scale_for(torch.stack(each).max() * HEADROOM)
            for group, each in largest.items()
        }

    @property
    def layers(self) -> list[str]:
        return list(self._linears)

    def run(self, original: list[Batch], quantized: list[Batch]) -> dict[str, NVFP4Weight]:
        """Also takes the text of both models through the block."""
        sites = find_sites(
            self._streamer.model.blocks[self._block],
            self._linears,
            original[0].hidden.to(self._device),
            lambda: self._streamer.output(self._block, original[0]),
        )
        points = {site.point for site in sites if site.point} | {OUTPUT}
        aims = []
        for batch in original:
            aims.append({point: x.cpu() for point, x in self._observe(batch, points).items()})
            batch.hidden = aims[-1][OUTPUT]

        weights: dict[str, NVFP4Weight] = {}
        for site in sites:
            if site.point:
                weights |= self._round(site, self._gather(site, site.point, quantized, aims))
        for some in self._within_memory([site for site in sites if not site.point]):
            for site, moments in zip(some, self._gather_routed(some, quantized), strict=True):
                weights |= self._round(site, moments)
        self._streamer.advance(self._block, quantized)
        return weights

    def replay(
        self, original: list[Batch], quantized: list[Batch], weights: Mapping[str, NVFP4Weight]
    ) -> None:
        """Do to the text what `run` did when it gave `weights`."""
        self._streamer.advance(self._block, original)
        for layer, weight in weights.items():
            scale = self._global_scales[fused_group(layer)]  # a stored reciprocal is not exact
            exact = replace(weight.to(self._device), global_scale=scale)
            self._linears[layer].weight.copy_(exact.dequantize())
        self._streamer.advance(self._block, quantized)

    def _observe(self, batch: Batch, points: set[str]) -> dict[str, Tensor]:
        """Run the block only as far as `points` need."""
        seen = {}

        def keep(point: str, x: Tensor) -> None:
            seen[point] = x.clone()
            if len(seen) == len(points):
                raise StopForward

        modules = {point: self._points[point] for point in points - {OUTPUT}}
        with on_input(modules, keep), suppress(StopForward):
            seen[OUTPUT] = self._streamer.output(self._block, batch)
        return seen

    def _gather(
        self, site: Site, point: str, batches: list[Batch], aims: list[dict[str, Tensor]]
    ) -> Moments:
        layer, moments = site.layers[0], self._empty_moments(site)
        for batch, aim in zip(batches, aims, strict=True):
            seen = self._observe(batch, {layer, point})
            drift = aim[point].to(self._device) - seen[point]
            moments.add(seen[layer].flatten(0, -2), drift.flatten(0, -2))
        return moments

    def _gather_routed(self, sites: list[Site], batches: list[Batch]) -> list[Moments]:
        moments = {site.layers[0]: self._empty_moments(site) for site in sites}
        readers = {layer: self._linears[layer] for layer in moments}
        with on_input(readers, lambda layer, x: moments[layer].add(x.flatten(0, -2))):
            for batch in batches:
                self._streamer.output(self._block, batch)
        return list(moments.values())

    def _within_memory(self, sites: list[Site]) -> Iterator[list[Site]]:
        if sites:
            widest = max(self._linears[site.layers[0]].in_features for site in sites)
            count = max(1, HESSIAN_BYTES // (torch.float32.itemsize * widest**2))
            yield from (sites[start : start + count] for start in range(0, len(sites), count))

    def _empty_moments(self, site: Site) -> Moments:
        return Moments(self._linears[site.layers[0]].in_features, self._device)

    def _round(self, site: Site, moments: Moments) -> dict[str, NVFP4Weight]:
        """The site's layers are rounded as one matrix, and put in the block."""
        if not moments.is_finite:
            raise NVFP4Error(
                f"The inputs of {site.layers[0]} are not finite on the calibration text. Check "
                "that the original model works, or use --method search."
            )
        matrices = {layer: self._linears[layer].weight for layer in site.layers}
        scales = {layer: self._global_scales[fused_group(layer)] for layer in site.layers}
        matrix = torch.cat(list(matrices.values()))
        matrix += moments.correction(None if site.adds_to_residual else matrix)
        row_scales = torch.cat([scales[layer].expand(len(matrices[layer])) for layer in matrices])
        stacked = quantize_gptq(matrix, moments.hessian(), row_scales)

        weights, start = {}, 0
        for layer, values in matrices.items():
            part = stacked.rows(slice(start, start := start + len(values)))
            weights[layer] = replace(part, global_scale=scales[layer]).to("cpu")
            values.copy_(part.dequantize())
        return weights
