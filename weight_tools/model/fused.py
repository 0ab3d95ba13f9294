"""Read the experts that ModelOpt stores fused, for gpt-oss and Llama 4, as single layers.

NVFP4 codes are uint8 [E, K / 2, N], with `<tensor>_weight_scale` [E, K / 16, N]. FP8 weights are
[E, K, N]. Any other scale, such as `<tensor>_weight_scale_2`, is one number for all experts.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from weight_tools.model.views import View, split_experts
from weight_tools.storage.header import Spec
from weight_tools.storage.reader import Listing, Reader


class SingleExpertReader(Reader):
    """Lists each such tensor's parts in its place. Any other is listed as it is."""

    def __init__(self, stored: Reader, config: Mapping[str, Any]) -> None:
        """Opens no file itself: `stored` has checked them, and does all the reading."""
        Listing.__init__(self, stored.folder, dict(stored.specs), stored.shards)
        self.tied = stored.tied
        self._stored, self._views = stored, _views(config, stored.specs)
        for name, view in self._views.items():
            spec = self._stored.specs[view.tensor]
            self.specs[name] = spec if view.expert is None else Spec(spec.dtype, view.shape(spec))
            self.specs.pop(view.tensor, None)

    def read(self, name: str, index: int | None = None) -> Tensor:
        if (view := self._views.get(name)) is None:
            return self._stored.read(name, index)
        stored = self._stored.read(view.tensor, view.expert)
        single = stored if view.expert is None else view.cut(stored).contiguous()
        return single if index is None else single[index]

    def read_pieces(self, name: str) -> Iterator[Tensor]:
        if name in self._views:
            return iter([self.read(name).flatten()])
        return self._stored.read_pieces(name)


def has_fused_codes(specs: Mapping[str, Spec]) -> bool:
    return any(_is_fused_codes(name, spec) for name, spec in specs.items())


def _is_fused_codes(name: str, spec: Spec) -> bool:
    return name.endswith("_proj") and spec.dtype.itemsize == 1 and len(spec.shape) == 3


def _views(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, View]:
    unpacked = {name: spec for name, spec in specs.items() if name.endswith("_bias")}
    for name, spec in specs.items():
        if _is_fused_codes(name, spec):
            (count, columns, rows), per_byte = spec.shape, 2 if spec.dtype == torch.uint8 else 1
            unpacked[name] = Spec(torch.float32, (count, per_byte * columns, rows))
    views = {}
    for name, view in split_experts(config, unpacked).items():
        views[name] = view
        if name.endswith(".weight"):
            layer, (count, _, rows) = name.removesuffix(".weight"), specs[view.tensor].shape
            for kind in "weight_scale", "weight_scale_2", "input_scale":
                if scales := specs.get(tensor := f"{view.tensor}_{kind}"):
                    is_fused = scales.shape[::2] == (count, rows)
                    part = view._replace(tensor=tensor) if is_fused else View(tensor)
                    views[f"{layer}.{kind}"] = part
    return views
