"""PyTorch's .bin files, loaded as weights only: no code in them is run."""

import pickle
import threading
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from nvfp4_linear.checkpoint.files import require_file
from nvfp4_linear.checkpoint.headers import DTYPES, Spec
from nvfp4_linear.errors import NVFP4Error

REMAP_BYTES = 1 << 28  # mapped pages count as our memory until the file is mapped afresh


class Pickles:
    """Keeps one file open. A file from before PyTorch 1.6 cannot be mapped, and is held whole."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._tensors: dict[str, Tensor] = {}
        self._is_mapped = False
        self._touched = 0

    def specs(self, path: Path) -> dict[str, Spec]:
        return {name: Spec.of(tensor) for name, tensor in self._open(path).items()}

    def tied(self, path: Path) -> set[str]:
        """The tensors that are an earlier tensor of the file under a second name."""
        first: dict[object, str] = {}
        return {
            name
            for name, tensor in self._open(path).items()
            if first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name) != name
        }

    def read(self, path: Path, name: str, select: Callable[[Tensor], Tensor]) -> Tensor:
        """A copy of the part of a tensor that `select` picks."""
        with self._lock:
            part = select(self._open(path)[name].detach())
            self._touched += part.nbytes
            return part.clone(memory_format=torch.contiguous_format)

    def _open(self, path: Path) -> dict[str, Tensor]:
        if path != self._path or (self._is_mapped and self._touched > REMAP_BYTES):
            self._path, self._tensors, self._touched = None, {}, 0
            self._tensors, self._is_mapped = _load(path)
            self._path = path
        return self._tensors


def _load(path: Path) -> tuple[dict[str, Tensor], bool]:
    require_file(path)
    try:
        is_mapped = _can_be_mapped(path)
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except MemoryError:
        raise NVFP4Error(f"{path} does not fit in memory. Save it as safetensors.") from None
    except pickle.UnpicklingError:
        raise NVFP4Error(
            f"{path} is damaged, or holds Python objects that would run code as they load; "
            "expected only tensors. Fetch it again, or use a safetensors copy of the model."
        ) from None
    except Exception:  # torch has a different error for each place at which a file may be cut
        raise NVFP4Error(f"{path} is truncated or is not a PyTorch file. Fetch it again.") from None
    for name, value in content.items() if isinstance(content, dict) else [("its root", content)]:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
        is_named = isinstance(content, dict) and isinstance(name, str)
        if not (is_named and is_dense and value.dtype in DTYPES.values()):
            raise NVFP4Error(
                f"{path} holds a {type(value).__name__} as {name}; expected only plain, named "
                "tensors. Load the model in transformers and call save_pretrained."
            )
    return content, is_mapped


def _can_be_mapped(path: Path) -> bool:
    """Mapping takes an archive's bytes as they lie, so they must not be compressed."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
