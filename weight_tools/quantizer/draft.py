"""Read back what this job has written, from files that are not finished yet."""

from pathlib import Path

import torch
from torch import Tensor

from weight_tools.folder.header import Place, Spec, parse_header


class Draft:
    """Each file has its whole header from the start, but may end before its last tensors."""

    def __init__(self, folder: Path) -> None:
        self._tensors: dict[str, tuple[Spec, Place]] = {}
        for path in folder.glob("model*.safetensors"):
            self._tensors |= parse_header(path)

    def read(self, name: str) -> Tensor:
        spec, place = self._tensors[name]
        with place.path.open("rb") as file:
            file.seek(place.offset)
            data = bytearray(file.read(spec.nbytes))
        return torch.frombuffer(data, dtype=spec.dtype).view(spec.shape)
