"""An original or a quantized checkpoint, seen alike: as float tensors under their stored names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from nvfp4_linear.checkpoint.names import layer_name
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.original import Original
from weight_tools.storage.reader import Reader, check_values


@dataclass(frozen=True)
class Weights:
    folder: Path
    config: Mapping[str, Any]
    shapes: dict[str, tuple[int, ...]]
    linears: set[str]  # the layers that come as [out, in], single experts and Conv1D included
    read: Callable[[str], Tensor]

    @classmethod
    def of_original(cls, model: Original, reader: Reader) -> Self:
        def read(name: str) -> Tensor:
            stored = model.views[name].tensor if name in model.views else name
            return check_values(stored, model.specs[stored], model.read(reader, name))

        split = {view.tensor for view in model.views.values()}
        names = [*(name for name in model.specs if name not in split), *model.views]
        linears = {layer_name(name) for name in model.views if name.endswith(".weight")}
        return cls(reader.folder, model.config, {n: model.shape(n) for n in names}, linears, read)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        config, reader, layers = checkpoint.config, checkpoint.reader, checkpoint.layers
        unquantized = Original(
            config, {name: reader.specs[name] for name in checkpoint.index.plain}
        )
        rest = cls.of_original(unquantized, reader)

        def read(name: str) -> Tensor:
            layer = layer_name(name)
            return checkpoint.dequantize(layer) if layer in layers else rest.read(name)

        shapes = rest.shapes | {f"{layer}.weight": x.shape for layer, x in layers.items()}
        return cls(reader.folder, config, shapes, rest.linears | set(layers), read)
