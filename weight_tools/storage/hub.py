"""A model's files on the Hugging Face hub, and the reason when the hub will not give them."""

import glob
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    hf_hub_download,
    list_repo_tree,
    parse_safetensors_file_metadata,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    SafetensorsParsingError,
)
from huggingface_hub.hf_api import RepoFile

from nvfp4_linear.checkpoint.files import CONFIG, PARAMS
from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.shards import CONTAINERS, PYTORCH, read_index
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.reader import Listing, check_index
from weight_tools.storage.side_files import EXTRA_WEIGHTS, OTHER_WEIGHTS
from weight_tools.terminal import gist

_REQUESTS_AT_ONCE = 8


class Repository:
    """One commit of a model. Opening it fetches every file but the weights, into `folder`."""

    def __init__(self, name: str) -> None:
        self._name = name
        large = [pattern for pattern in OTHER_WEIGHTS if pattern != PARAMS]
        with _explained(name):
            self.folder = Path(
                snapshot_download(name, revision=_revision(name), ignore_patterns=large)
            )
            self._commit = self.folder.name  # the cache names a snapshot after its commit
            tree = list_repo_tree(name, revision=self._commit)
            self._sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
        self.container = next((c for c in CONTAINERS if self._sizes.keys() & c), None)

    def fetch_weights(self) -> None:
        """One copy of them."""
        self._fetch([*map(glob.escape, self._shards()[0]), EXTRA_WEIGHTS])

    def headers(self) -> Listing | None:
        """None if the weights are here already, or have no headers, as .bin files do not."""
        if self.container is None or self.container == PYTORCH:
            return None
        shards, index = self._shards()
        if all((self.folder / shard).exists() for shard in shards):
            return None
        with _explained(self._name), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            headers = dict(zip(shards, pool.map(self._header, shards), strict=True))
        check_index(self.folder / self.container.index_file, index, headers)
        specs = {name: spec for header in headers.values() for name, spec in header.items()}
        sizes = {self.folder / shard: self._sizes[shard] for shard in shards}
        return Listing(self.folder, specs, sizes, self.container)

    def _shards(self) -> tuple[list[str], dict[str, str] | None]:
        """The weight files, and their index if they have one."""
        if self.container is None:
            return [], None
        single_file, index_file = self.container
        if index_file not in self._sizes:
            return [single_file], None
        if not (self.folder / index_file).exists():
            self._fetch([index_file])
        index = read_index(self.folder / index_file) or {}
        if absent := set(index.values()) - self._sizes.keys():
            raise NVFP4Error(
                f"{self._name} lacks {min(absent)}, which its {index_file} lists. Its upload may "
                "be unfinished: try again later."
            )
        return sorted(set(index.values())), index

    def _header(self, shard: str) -> dict[str, Spec]:
        damaged = NVFP4Error(
            f"{shard} in {self._name} is truncated or is not a safetensors file. Use another copy "
            "of the model."
        )
        try:
            header = parse_safetensors_file_metadata(self._name, shard, revision=self._commit)
        except SafetensorsParsingError:
            raise damaged from None
        specs = {
            n: Spec.parse(f"{n} in {shard}", t.dtype, t.shape) for n, t in header.tensors.items()
        }
        if sum(spec.nbytes for spec in specs.values()) >= self._sizes[shard]:
            raise damaged
        return specs

    def _fetch(self, patterns: Iterable[str]) -> None:
        with _explained(self._name):
            snapshot_download(self._name, revision=self._commit, allow_patterns=[*patterns])


def cached_folder(name: str) -> Path | None:
    """Where transformers would find the model without the hub, whatever files that lacks."""
    with suppress(ValueError):  # not a name that the hub allows
        for file in CONFIG, PARAMS:
            if isinstance(path := try_to_load_from_cache(name, file), str):
                return Path(path).parent
    return None


def _revision(name: str) -> str:
    """The commit that serves config.json, which is the one that transformers would load.

    A mirror may give `main` as a newer commit, whose files it does not hold.
    """
    try:
        return Path(hf_hub_download(name, CONFIG)).parent.name
    except EntryNotFoundError as error:
        if isinstance(error, LocalEntryNotFoundError):  # the hub did not say that there is none
            raise
        return "main"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except NVFP4Error:
        raise
    except Exception as error:  # the hub's client has changed its HTTP library, and its errors
        raise NVFP4Error(_explanation(name, error)) from None


def _explanation(name: str, error: BaseException) -> str:
    """The client wraps many a refusal in an error that blames the connection."""
    while error.__cause__ and not isinstance(error, HfHubHTTPError | OfflineModeIsEnabled):
        error = error.__cause__
    if isinstance(error, OfflineModeIsEnabled):
        return (
            f"{name} is not a folder here, and offline mode keeps what its cache lacks from being "
            "downloaded. Check the name, or unset HF_HUB_OFFLINE."
        )
    if not isinstance(error, HfHubHTTPError) or error.response is None:
        return (
            f"{name} is not a folder here, and downloading it failed: {gist(error)}. Check the "
            "name, the network and the space in the hub's cache."
        )
    reason = " ".join((error.server_message or "no reason given").split())[:500].rstrip(".")
    answer = f"The hub answered {error.response.status_code}: {reason}."
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. {answer} Accept its terms on the hub, then run `hf auth login`."
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"{name} is neither a folder here nor a model on the hub. {answer} Check the spelling; "
            "for a private model, run `hf auth login`."
        )
    is_refusal = error.response.status_code in (401, 403)
    remedy = "Check your token with `hf auth whoami`." if is_refusal else "Try again later."
    return f"{name} could not be downloaded. {answer} {remedy}"
