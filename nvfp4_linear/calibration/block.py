"""GPTQ over one block. It goes a site at a time, and each site sees the errors of all before it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from nvfp4_linear.calibration.hooks import StopForward, on_input
from nvfp4_linear.calibration.sites import OUTPUT, Site, block_points, find_sites
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.floats import matrix_of
from nvfp4_linear.quantize.gptq import quantize_gptq
from nvfp4_linear.quantize.moments import Moments
from nvfp4_linear.quantize.siblings import shared_global_scales
from nvfp4_linear.weight import NVFP4Weight

HEADROOM = 2  # in the global scale, because corrections and the scale search both reach upwards
HESSIAN_BYTES = 4 * 10**9  # for the experts that are gathered in one pass over the batches


class Feed(Protocol):
    """A batch that has come as far as the block. Each method gives hidden states."""

    def input(self) -> Tensor: ...

    def output(self) -> Tensor:
        """Run the block."""

    def advance(self) -> Tensor:
        """Run the block for the last time, and go on to the next."""


def global_scales(linears: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return shared_global_scales(((n, matrix_of(each)) for n, each in linears.items()), HEADROOM)


class BlockQuantizer:
    """Writes the rounded values into `linears`. The batches come twice: once through the original
    blocks before this one, and once through the quantized ones.
    """

    def __init__(
        self, block: nn.Module, linears: Mapping[str, nn.Module], scales: Mapping[str, Tensor]
    ) -> None:
        self._block, self._linears, self._scales = block, linears, scales
        self._points = block_points(block, linears)

    @property
    def layers(self) -> list[str]:
        return list(self._linears)

    def run(
        self, original: Sequence[Feed], quantized: Sequence[Feed], corrects_drift: bool = True
    ) -> dict[str, NVFP4Weight]:
        """The weights, on the CPU. Also takes the batches of both models through the block.

        Correcting drift holds the original input of every site, too much for a whole decoder.
        """
        sites = [Site([layer]) for layer in self._linears]
        if corrects_drift:
            sites = find_sites(self._block, self._linears, original[0].input(), original[0].output)
        points = {site.point for site in sites if site.point} | {OUTPUT}
        aims = [
            {point: x.cpu() for point, x in self._observe(feed.advance, points).items()}
            for feed in original
        ]
        weights: dict[str, NVFP4Weight] = {}
        for site in sites:
            if site.point:
                weights |= self._round(site, self._gather(site, site.point, quantized, aims))
        for some in self._within_memory([site for site in sites if not site.point]):
            for site, moments in zip(some, self._gather_routed(some, quantized), strict=True):
                weights |= self._round(site, moments)
        for feed in quantized:
            feed.advance()
        return weights

    def replay(
        self,
        original: Sequence[Feed],
        quantized: Sequence[Feed],
        weights: Mapping[str, NVFP4Weight],
    ) -> None:
        """Do to the batches what `run` did when it gave `weights`."""
        for feed in original:
            feed.advance()
        for layer, weight in weights.items():
            exact = replace(weight, global_scale=self._scales[layer])  # a stored reciprocal is not
            matrix = matrix_of(self._linears[layer])
            matrix.copy_(exact.to(matrix.device).dequantize())
        for feed in quantized:
            feed.advance()

    def _observe(self, run: Callable[[], Tensor], points: set[str]) -> dict[str, Tensor]:
        """Run the block only as far as `points` need."""
        seen: dict[str, Tensor] = {}

        def keep(point: str, x: Tensor) -> None:
            seen.setdefault(point, x.clone())
            if len(seen) == len(points):
                raise StopForward

        modules = {point: self._points[point] for point in points - {OUTPUT}}
        with on_input(modules, keep), suppress(StopForward):
            seen[OUTPUT] = run()
        return seen

    def _gather(
        self, site: Site, point: str, feeds: Sequence[Feed], aims: list[dict[str, Tensor]]
    ) -> Moments:
        """What a model computes may depend on the data, so a batch may miss a point."""
        layer, moments = site.layers[0], self._empty_moments(site)
        for feed, aim in zip(feeds, aims, strict=True):
            seen = self._observe(feed.output, {layer, point})
            if point in seen and point in aim and aim[point].shape == seen[point].shape:
                drift = _rows(aim[point].to(seen[point].device)) - _rows(seen[point])
                if layer in seen and len(x := _rows(seen[layer])) == len(drift):
                    moments.add(x, drift.to(x.device))
            elif layer in seen:
                moments.add(_rows(seen[layer]))
        return moments

    def _gather_routed(self, sites: list[Site], feeds: Sequence[Feed]) -> list[Moments]:
        moments = {site.layers[0]: self._empty_moments(site) for site in sites}
        readers = {layer: self._linears[layer] for layer in moments}
        with on_input(readers, lambda layer, x: moments[layer].add(_rows(x))):
            for feed in feeds:
                feed.output()
        return list(moments.values())

    def _within_memory(self, sites: list[Site]) -> Iterator[list[Site]]:
        if sites:
            widest = max(matrix_of(self._linears[site.layers[0]]).shape[1] for site in sites)
            count = max(1, HESSIAN_BYTES // (torch.float32.itemsize * widest**2))
            yield from (sites[start : start + count] for start in range(0, len(sites), count))

    def _empty_moments(self, site: Site) -> Moments:
        matrix = matrix_of(self._linears[site.layers[0]])
        return Moments(matrix.shape[1], matrix.device)

    def _round(self, site: Site, moments: Moments) -> dict[str, NVFP4Weight]:
        """The site's layers are rounded as one matrix, and put in the block."""
        if not moments.is_finite:
            raise NVFP4Error(
                f"The inputs of {site.layers[0]} are not finite on the calibration data. Check "
                "that the original model works on it, or use the method search."
            )
        matrices = {layer: matrix_of(self._linears[layer]) for layer in site.layers}
        matrix = torch.cat(list(matrices.values())).float()
        row_scales = torch.cat([self._scales[n].expand(len(each)) for n, each in matrices.items()])
        with torch.autocast(matrix.device.type, enabled=False):
            matrix += moments.correction(None if site.adds_to_residual else matrix)
            stacked = quantize_gptq(matrix, moments.hessian(), row_scales.to(matrix.device))

        weights, start = {}, 0
        for layer, values in matrices.items():
            part = stacked.rows(slice(start, start := start + len(values)))
            values.copy_(part.dequantize())
            codes, scales = (tensor.to("cpu", copy=True) for tensor in (part.codes, part.scales))
            weights[layer] = NVFP4Weight(codes, scales, self._scales[layer], part.in_features)
        return weights


def _rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2).float()
