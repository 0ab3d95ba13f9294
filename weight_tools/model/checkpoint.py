"""An NVFP4 checkpoint in any of the formats: its index, and its layers' values."""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Self

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.base import Format
from nvfp4_linear.checkpoint.compressed_tensors import CompressedTensors
from nvfp4_linear.checkpoint.experts import expert_of
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.layer import REMEDY, checked_scales, multiplier
from nvfp4_linear.checkpoint.modelopt import ModelOpt
from nvfp4_linear.checkpoint.names import fused_group
from nvfp4_linear.checkpoint.policy import Role
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.weight import NVFP4Weight
from weight_tools.model.settings import describe_folder
from weight_tools.storage.reader import Listing, Reader, check_values, read_config
from weight_tools.storage.source import Source


class SingleExpertReader(Reader):
    """Reads the tensors of an index, in which stacks of experts are split."""

    def __init__(self, stored: Reader, index: Index) -> None:
        """Opens no file itself: `stored` has checked them, and does all the reading."""
        Listing.__init__(self, stored.folder, index.specs, stored.shards, stored.container)
        self._stored, self._index, self.stamps = stored, index, stored.stamps

    def read(self, name: str, index: int | None = None) -> Tensor:
        if name not in self._index.views:
            return self._stored.read(name, index)
        single = self._index.read(self._stored.read, name)
        return single if index is None else single[index]

    def read_pieces(self, name: str) -> Iterator[Tensor]:
        if name in self._index.views:
            return iter([self.read(name).flatten()])
        return self._stored.read_pieces(name)

    def sample(self) -> int:
        return self._stored.sample()


class Checkpoint:
    """Opening one reads no values. It may have faults, until `check` has passed."""

    def __init__(self, index: Index, stored: Listing) -> None:
        self.index, self.config, self.layers = index, index.config, index.layers
        self.listing = (
            SingleExpertReader(stored, index)
            if isinstance(stored, Reader)
            else Listing(stored.folder, index.specs, stored.shards, stored.container)
        )

    @classmethod
    def open(
        cls, source: Source, *, needs_values: bool = True, without: Container[str] = ()
    ) -> Self:
        config = read_config(source.config_file)
        description = describe_folder(source.folder, config)
        stored = source.reader() if needs_values else source.listing()
        specs = {name: spec for name, spec in stored.specs.items() if name not in without}
        if not (index := Index(config, description, specs)).is_nvfp4:
            state = "holds no NVFP4" if index.layers or description.is_given else "is not quantized"
            raise NVFP4Error(
                f"{source.folder} {state}. Give an NVFP4 checkpoint, or make one with "
                "`weight_tools quantize`."
            )
        return cls(index, stored)

    @property
    def reader(self) -> Reader:
        assert isinstance(self.listing, Reader), "it was opened without its values"
        return self.listing

    @property
    def format(self) -> type[Format]:
        """The one that the config names, or else the one whose names the tensors have."""
        if isinstance(self.index.description, Format):
            return type(self.index.description)
        is_packed = any(layer.is_packed for layer in self.layers.values())
        return CompressedTensors if is_packed else ModelOpt

    @property
    def left_alone(self) -> dict[str, Role]:
        return {layer: role for layer, role in self.index.roles.items() if layer not in self.layers}

    def check(self) -> None:
        """Raise the first fault that names, shapes and types show."""
        self.index.check()
        if not self.layers:
            raise NVFP4Error(f"{self.listing.folder} holds no quantized layer. {REMEDY}")

    def nvfp4(self, layer: str) -> NVFP4Weight:
        return self.layers[layer].nvfp4(self.reader.read)

    def dequantize(self, layer: str) -> Tensor:
        """A layer's weight as float32 [out, in]."""
        name, values = (
            self.layers[layer].parts.weight,
            self.layers[layer].dequantize(self.reader.read),
        )
        return check_values(name, self.reader.specs[name], values)

    def slices(self, layer: str) -> Iterator[tuple[slice, Tensor]]:
        """The same, some rows at a time."""
        name = self.layers[layer].parts.weight
        for rows, values in self.layers[layer].slices(self.reader.read):
            yield rows, check_values(name, self.reader.specs[name], values)

    def input_scale(self, layer: str) -> Tensor | None:
        """As a float32 scalar that multiplies. None for an expert that calibration missed."""
        if (name := self.layers[layer].parts.input_scale) is None:
            return None
        stored = self.reader.read(name)
        if expert_of(layer) and float(stored) in (0, math.inf):
            return None
        return checked_scales(multiplier(stored, name), name)

    def input_scale_of_peers(self, layer: str) -> Tensor:
        """For such an expert: the largest that the same layer has in any other."""
        mixture, _, leaf = layer.rsplit(".", 2)
        return self._largest_input_scales.get((mixture, leaf), torch.ones(()))

    def unequal_global_scales(self) -> list[list[str]]:
        """The groups of layers that run as one matrix, yet do not share a global scale."""
        groups: dict[str, dict[str, float]] = defaultdict(dict)
        for name, layer in self.layers.items():
            if scale := layer.parts.global_scale:
                groups[fused_group(name)][name] = float(multiplier(self.reader.read(scale), scale))
        return [list(group) for group in groups.values() if len(set(group.values())) > 1]

    @functools.cached_property
    def _largest_input_scales(self) -> dict[tuple[str, str], Tensor]:
        largest: dict[tuple[str, str], Tensor] = {}
        for layer in self.layers:
            if (expert := expert_of(layer)) and (scale := self.input_scale(layer)) is not None:
                key = expert.mixture, expert.leaf
                largest[key] = scale.maximum(largest.get(key, scale))
        return largest
