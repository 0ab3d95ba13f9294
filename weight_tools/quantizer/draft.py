"""Read back what this job has written, from files that are not finished yet."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from weight_tools.folder.header import DTYPES


class Draft:
    """Each file has its whole header from the start, but may end before its last tensors."""

    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in folder.glob("model*.safetensors"):
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._entries |= {name: (path, file.tell(), e) for name, e in header.items()}

    def read(self, name: str) -> Tensor:
        path, data_start, entry = self._entries[name]
        start, end = entry["data_offsets"]
        with path.open("rb") as file:
            file.seek(data_start + start)
            data = bytearray(file.read(end - start))
        return torch.frombuffer(data, dtype=DTYPES[entry["dtype"]]).view(entry["shape"])
