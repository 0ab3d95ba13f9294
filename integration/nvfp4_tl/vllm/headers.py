"""The headers of the safetensors files that vLLM will load, read once for all ranks."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from nvfp4_linear.checkpoint.headers import Spec, read_specs
from nvfp4_linear.checkpoint.layer import REMEDY
from nvfp4_linear.checkpoint.shards import CONSOLIDATED, SAFETENSORS, read_index
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.vllm import logger
from nvfp4_tl.vllm_internals import (
    get_safetensors_params_metadata,
    is_runai_obj_uri,
    list_safetensors,
)


def read_headers(model: str, revision: str | None) -> dict[str, Spec]:
    """`model` is a folder, a hub name or a URL. Empty if the weights are in another file format."""
    if is_runai_obj_uri(model):
        return _streamed_headers(model)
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


def _streamed_headers(url: str) -> dict[str, Spec]:
    """From an object store, by the library that vLLM will stream the weights with."""
    from runai_model_streamer import DistributedStreamer
    from runai_model_streamer.safetensors_streamer.safetensors_pytorch import prepare_request

    files = list_safetensors(url)
    try:
        with DistributedStreamer() as streamer:
            headers = prepare_request(streamer, files, None) if files else []
    except ValueError as error:
        raise NVFP4Error(f"The weights at {url} cannot be read: {error} {REMEDY}") from None
    entries = (entry for _, its_entries, _ in headers for entry in its_entries)
    return {x.name: Spec.parse(x.name, x.dtype, x.shape) for x in entries}


def _weight_files(folder: Path) -> list[Path]:
    """vLLM prefers Mistral's layout, and reads the files in the index, or else all."""
    files = sorted(folder.glob("*.safetensors"))
    if files and all(file.match("model-*-part-*") for file in files):
        return []  # each rank's own state, under vLLM's names
    consolidated = sorted(folder.glob("consolidated*.safetensors"))
    with suppress(NVFP4Error):  # for vLLM to report
        if index := read_index(folder / (CONSOLIDATED if consolidated else SAFETENSORS).index_file):
            return sorted({folder / name for name in index.values()})
    return consolidated or files


def _cached_files(model: str, revision: str | None) -> list[Path]:
    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a hub name
        return []
    return _weight_files(Path(config).parent) if isinstance(config, str) else []
