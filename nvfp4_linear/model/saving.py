"""save: write any module as a folder in the stored format."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4_linear.checkpoint.headers import DTYPES
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.layer import QuantizedLayer
from nvfp4_linear.model import pretrained
from nvfp4_linear.model.folder import check_writable, write_folder
from nvfp4_linear.model.structure import unwrapped

# Notes in the weights' header, each a JSON object.
TIED = "nvfp4_tl.tied"  # from a matrix that is left out, to the one that it is
ACTIVATIONS = "nvfp4_tl.activations"  # each layer's setting, if they differ
EXTRA_STATE = "nvfp4_tl.extra_state"  # what modules put in the state dict besides tensors


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write `model` to the folder `path`, for `load`. Only an earlier save there is replaced."""
    check_writable(Path(path))
    with unwrapped(model) as root:
        _save(root, Path(path))


def _save(model: nn.Module, folder: Path) -> None:
    layers = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedLayer)}
    with ExitStack() as stack:
        for layer in layers.values():  # a GPU need not have room for a second copy of them all
            stack.enter_context(layer.register_state_dict_post_hook(_move_to_cpu))
        state = model.state_dict(keep_vars=True)

    extra = {name: state.pop(name) for name in [*state] if _is_json(state[name])}
    first: dict[int, str] = {}
    for name, tensor in state.items():
        if found := _objection(tensor):
            raise NVFP4Error(f"{name} is {found}, so it cannot be saved. Load or remove it first.")
        if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
            first.setdefault(id(tensor), name)
    tied = {name: kept for name, t in state.items() if (kept := first.get(id(t), name)) != name}
    notes = {key: json.dumps(note) for key, note in ((TIED, tied), (EXTRA_STATE, extra)) if note}
    if len({layer.activations for layer in layers.values()}) > 1:
        notes[ACTIVATIONS] = json.dumps({name: x.activations for name, x in layers.items()})

    listed = {name: tensor for name, tensor in state.items() if name not in tied}
    unlisted = {name: t for name, _, _, t in unlisted_tensors(model) if not _objection(t)}
    write_folder(folder, _config(model), _apart(listed), _apart(unlisted), notes)


def unlisted_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """What a skeleton lacks and `state_dict()` does too: non-persistent buffers and attributes.

    Each comes with its name in the model, its module, and its name there.
    """
    for path, module in model.named_modules():
        buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in sorted((vars(module) | buffers).items()):
            is_packed = isinstance(module, QuantizedLayer) and name.startswith(("up_", "down_"))
            if type(value) is Tensor and not is_packed:
                yield f"{path}.{name}".removeprefix("."), module, name, value


def _is_json(value: object) -> bool:
    """Whether JSON gives it back as it is."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _objection(value: object) -> str | None:
    """What keeps safetensors from holding it, if anything."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return "neither a dense tensor nor plain JSON"
    if value.dtype not in DTYPES.values():
        return str(value.dtype)
    return "on the meta device" if value.is_meta else None


def _move_to_cpu(_: nn.Module, state: dict[str, Any], prefix: str, __: object) -> None:
    for name in reversed(state):  # the layer's own are the last so far
        if not name.startswith(prefix):
            break
        if isinstance(state[name], Tensor) and not state[name].is_meta:
            state[name] = state[name].cpu()


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors wants them: contiguous, and sharing no memory."""
    seen, apart = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return apart


def _config(model: Any) -> dict[str, Any]:
    """With the model's own, if it is one of transformers' or of diffusers'."""
    config = {}
    if pretrained.is_pretrained(model):
        config = json.loads(model.config.to_json_string())
        dtype = str(model.dtype).removeprefix("torch.")
        config |= {"architectures": [type(model).__name__], "dtype": dtype}
    elif hasattr(model, "to_json_string"):
        config = json.loads(model.to_json_string())
    return config | {"quantization_config": pretrained.quantization_config(model)}
