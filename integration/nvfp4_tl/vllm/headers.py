"""The headers of the safetensors files that vLLM will load, read once for all ranks."""

import json
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from nvfp4_linear.checkpoint.headers import Spec, read_specs
from nvfp4_tl.vllm import logger
from nvfp4_tl.vllm_internals import get_safetensors_params_metadata


def read_headers(model: str, revision: str | None) -> dict[str, Spec]:
    """`model` is a folder or a hub name. Empty if the weights are in another file format."""
    if Path(model).is_dir():
        files = _weight_files(Path(model))
        return {name: spec for path in files for name, spec in read_specs(path).items()}
    for path in filter(Path.exists, _cached_files(model, revision)):  # vLLM fetches the others
        read_specs(path)
    try:
        entries = get_safetensors_params_metadata(model, revision=revision)
    except Exception:  # for vLLM's loader to report, if it comes to read the files
        logger.debug("The safetensors headers of %s cannot be read", model, exc_info=True)
        return {}
    entries.pop("__metadata__", None)
    return {name: Spec.parse(name, x["dtype"], x["shape"]) for name, x in entries.items()}


def _weight_files(folder: Path) -> list[Path]:
    """vLLM prefers Mistral's layout, and reads the files in the index, or else all."""
    consolidated = sorted(folder.glob("consolidated*.safetensors"))
    index = folder / f"{'consolidated' if consolidated else 'model'}.safetensors.index.json"
    try:
        return sorted({folder / n for n in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # for vLLM to report
        return consolidated or sorted(folder.glob("*.safetensors"))


def _cached_files(model: str, revision: str | None) -> list[Path]:
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a hub name
        return []
    return _weight_files(Path(config).parent) if isinstance(config, str) else []
