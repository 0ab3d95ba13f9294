"""The records of a text file, a table, a data set's folder or a data set on the hub."""

import csv
import gzip
import io
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Iterator
from glob import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

from nvfp4_linear.checkpoint.files import LFS_SIGNATURE, as_text
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from weight_tools.terminal import gist

Records = Iterator[tuple[str, Any]]  # each with its place, for errors

REMEDY = "Give UTF-8 text, JSON, JSON Lines, CSV or Parquet."
_JSON, _CSV, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]*){0,2}")


def is_on_hub(source: Path) -> bool:
    """Refuses what is neither here nor a hub name. A mistyped file is not asked of the hub."""
    if source.exists():
        return False
    is_file = _suffix(source) in (".txt", *_JSON, *_CSV, *_COLUMNAR) or source.parent.is_dir()
    if is_file or not _HUB_NAME.fullmatch(str(source)):
        raise NVFP4Error(
            f"{source} cannot be read: No such file or folder. Name one, or a data set on the hub "
            "as OWNER/NAME[:CONFIG[:SPLIT]]."
        )
    return True


def read_records(source: Path, characters: int) -> Records:
    """Read only as they are asked for. Plain text is one record, of its first `characters`."""
    if is_on_hub(source) or source.is_dir():
        yield from _data_set(source)
        return
    try:
        with gzip.open(source) if source.suffix.lower() == ".gz" else source.open("rb") as file:
            if file.peek(len(LFS_SIGNATURE)).startswith(LFS_SIGNATURE):
                raise NVFP4Error(
                    f"{source} is a Git LFS pointer, not the file itself. Run `git lfs pull` in "
                    "its folder, or give the data set's hub name."
                )
            is_columnar = _suffix(source) in _COLUMNAR
            yield from (
                _data_set(source) if is_columnar else _file(source, as_text(file), characters)
            )
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise NVFP4Error(f"{source} cannot be read as text ({error}). {REMEDY}") from None
    except OSError as error:
        raise NVFP4Error(f"{source} cannot be read: {error.strerror}. {REMEDY}") from None


def parsed(text: str) -> Any:
    """None for what is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file(path: Path, file: TextIO, characters: int) -> Records:
    suffix, head = _suffix(path), file.read(characters)
    if "\0" in head:
        raise NVFP4Error(f"{path} is a binary file. {REMEDY}")
    if suffix not in (*_JSON, *_CSV) and not head.lstrip().startswith("{"):
        yield str(path), head
        return
    start = head + file.readline()
    first, lines = start.lstrip().partition("\n")[0], itertools.chain(io.StringIO(start), file)
    if suffix in _CSV:
        yield from _rows(path, lines, max(",;\t", key=first.count))
    elif suffix not in _JSON and not isinstance(parsed(first), dict):
        yield str(path), head
    elif parsed(first) is None and first[:1] in ("[", "{"):  # one value, over many lines
        try:
            yield str(path), json.loads("".join(lines))
        except (json.JSONDecodeError, RecursionError) as error:
            raise NVFP4Error(f"{path} is not valid JSON ({error}). {REMEDY}") from None
    else:
        yield from ((f"{path}, line {n}", parsed(x)) for n, x in enumerate(lines, 1) if x.strip())


def _rows(path: Path, lines: Iterator[str], delimiter: str) -> Records:
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(lines, delimiter=delimiter, strict=delimiter != "\t")
    filled = filter(any, rows)
    try:
        names = [name.strip() for name in next(filled, [])]
        for row in filled:
            if any(row[len(names) :]):
                raise csv.Error(f"{len(row)} fields, where the header has {len(names)}")
            yield (
                f"{path}, line {rows.line_num}",
                dict(itertools.zip_longest(names, row[: len(names)])),
            )
    except csv.Error as error:
        raise NVFP4Error(
            f"{path}, line {rows.line_num} is not valid CSV ({error}). Put the columns' names in "
            "the first row, and quote the text; or, if it is plain text, name it .txt."
        ) from None


def _data_set(source: Path) -> Records:
    if find_spec("datasets") is None:
        raise NVFP4Error(f"Reading {source} needs datasets. Run `pip install datasets`.")
    try:
        with tempfile.TemporaryDirectory() as cache:
            for at, row in enumerate(_stream(source, cache).decode(False), 1):
                yield f"{source}, row {at}", row
    except NVFP4Error:
        raise
    except Exception as error:  # datasets has no one error for a bad name or file
        remedy = REMEDY if source.exists() else "Name it as OWNER/NAME[:CONFIG[:SPLIT]]."
        raise NVFP4Error(
            f"The data set {source} cannot be read ({gist(error)}). {remedy}"
        ) from None


def _stream(source: Path, cache: str) -> Any:
    """An IterableDataset."""
    import datasets

    if source.is_file() and _suffix(source) == ".arrow":
        return datasets.IterableDataset.from_file(str(source))
    if source.is_file():
        return datasets.IterableDataset.from_parquet(
            escape(str(source.absolute())), cache_dir=cache
        )
    name, config, split = str(source.absolute()), "", ""
    if not source.is_dir():
        name, config, split, *_ = *str(source).split(":"), "", ""
    if any((source / mark).exists() for mark in ("state.json", "dataset_dict.json")):
        found = datasets.load_from_disk(name)
    else:
        found = datasets.load_dataset(name, config or None, streaming=True, cache_dir=cache)
    if isinstance(found, dict):
        split = split or (str(next(iter(found))) if len(found) == 1 else "train")
        if split not in found:
            raise NVFP4Error(
                f"{source} has no split {split!r}, but {first_few([*map(str, found)], 8)}. Name "
                "one as OWNER/NAME:CONFIG:SPLIT, or name one of its files."
            )
        found = found[split]
    return found.to_iterable_dataset() if isinstance(found, datasets.Dataset) else found
