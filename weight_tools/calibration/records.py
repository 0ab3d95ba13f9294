"""The records of a text file, a table, a data set's folder or a data set on the hub."""

import csv
import gzip
import io
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TextIO

from nvfp4_linear.checkpoint.files import LFS_SIGNATURE, as_text
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.messages import first_few
from weight_tools.terminal import gist

Records = Generator[tuple[str, Any], None, None]  # each with its place, for errors

REMEDY = "Give UTF-8 text, JSON, JSON Lines, CSV or Parquet."
NOT_JSON = object()
_JSON, _CSV, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
_TEXT = ".txt", *_JSON, *_CSV
_GZIP_SIGNATURE, _PARQUET_SIGNATURE, _FEATHER_SIGNATURE = b"\x1f\x8b", b"PAR1\x15", b"ARROW1"
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')  # of records, in a file of any name
_HEADER = re.compile(r'((?:"\w*"|\w*)[,;\t|])+"?[A-Za-z]\w*"?', re.ASCII)  # of a table, likewise
# Many TSVs quote nothing. In the others, a cell that starts with a quotation mark ends with one.
_QUOTED_TSV = re.compile(r'(?:(?:"(?:[^"]+|"")*+"?|(?!")[^\t\n]*)(?:[\t\n]|\Z))*+')
_BATCH_ROWS = 256
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]*){0,2}")
_loads = json.JSONDecoder(parse_constant=lambda _: None).decode  # pandas' empty cells are NaN


def is_on_hub(source: Path) -> bool:
    """Refuses what is neither here nor a hub name. A mistyped file is not asked of the hub."""
    if source.exists():
        return False
    is_file = _suffix(source) in (*_TEXT, *_COLUMNAR) or source.parent.is_dir()
    if is_file or not _HUB_NAME.fullmatch(str(source)):
        raise NVFP4Error(
            f"{source} cannot be read: No such file or folder. Name one, or a data set on the hub "
            "as OWNER/NAME[:CONFIG[:SPLIT]]."
        )
    return True


def read_records(source: Path, characters: int) -> Records:
    """Read only as they are asked for. Plain text is one record, of its first `characters`."""
    if is_on_hub(source) or source.is_dir():
        with _blaming(source):
            yield from _data_set(source, characters)
        return
    try:
        with source.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_SIGNATURE) else raw
            _refuse_pointer(source, start := file.peek(len(LFS_SIGNATURE)))
            if _suffix(source) in _COLUMNAR or start.startswith(_PARQUET_SIGNATURE):
                with _blaming(source):
                    yield from _numbered(source, _table(file, start, _suffix(source) == ".arrow"))
            else:
                yield from _file(source, as_text(file), characters)
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise NVFP4Error(f"{source} cannot be read as text ({error}). {REMEDY}") from None
    except OSError as error:
        raise NVFP4Error(f"{source} cannot be read: {error.strerror}. {REMEDY}") from None


def parsed(text: str) -> Any:
    """NOT_JSON for what is not."""
    try:
        return _loads(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(LFS_SIGNATURE):
        raise NVFP4Error(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder, "
            "or give the data set's hub name."
        )


def _file(path: Path, file: TextIO, characters: int) -> Records:
    suffix, head = _suffix(path), file.read(characters)
    if "\0" in head:
        raise NVFP4Error(f"{path} is a binary file. {REMEDY}")
    csv.field_size_limit(2**31 - 1)
    is_table = suffix in _CSV or (suffix not in _JSON and _starts_as_table(head))
    if not is_table and suffix not in _JSON and not _JSON_START.match(head):
        yield str(path), head
        return
    start = head + file.readline()
    first, lines = start.lstrip().partition("\n")[0], itertools.chain(io.StringIO(start), file)
    if is_table:
        delimiter = max("\t,;" if suffix == ".tsv" else ",;\t|", key=first.count)
        is_quoted = delimiter != "\t" or _QUOTED_TSV.fullmatch(start) is not None
        yield from _rows(path, lines, delimiter, is_quoted)
    elif parsed(first) is NOT_JSON and first[:1] in ("[", "{"):  # one value, over many lines
        text = "".join(lines)
        try:
            value = _loads(text)
        except (ValueError, RecursionError) as error:
            if suffix in _JSON:
                raise NVFP4Error(f"{path} is not valid JSON ({error}). {REMEDY}") from None
            value = head  # prose that only starts like JSON
        yield str(path), value
    else:  # files that were joined may each have had a byte-order mark
        filled = ((n, line.lstrip("\ufeff")) for n, line in enumerate(lines, 1) if line.strip())
        yield from ((f"{path}, line {n}", parsed(line)) for n, line in filled)


def _starts_as_table(text: str) -> bool:
    """Whether it has a line of bare names, and then rows of as many fields."""
    if not (header := _HEADER.fullmatch(text.partition("\n")[0])):
        return False
    rows = filter(None, csv.reader(io.StringIO(text), delimiter=header[1][-1]))
    widths = [*map(len, itertools.islice(rows, 3))]
    return len(widths) > 1 and len(set(widths)) == 1


def _rows(path: Path, lines: Iterator[str], delimiter: str, is_quoted: bool) -> Records:
    rows = csv.reader(lines, delimiter=delimiter, quotechar='"' if is_quoted else None, strict=True)
    filled = (row for row in rows if "".join(row).strip())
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
            "the first row, and quote the text. Plain text has no such row, and is named .txt."
        ) from None


def _numbered(source: Path, rows: Iterable[dict[str, Any]]) -> Records:
    yield from ((f"{source}, row {at}", row) for at, row in enumerate(rows, 1))


@contextmanager
def _blaming(source: Path) -> Iterator[None]:
    """For what datasets, or the pyarrow that comes with it, reads from `source`."""
    if find_spec("datasets") is None:
        raise NVFP4Error(f"Reading {source} needs datasets. Run `pip install datasets`.")
    try:
        yield
    except NVFP4Error:
        raise
    except Exception as error:  # they have no one error for a bad name or file
        for path in filter(Path.is_file, source.rglob("*")):
            with path.open("rb") as file:
                _refuse_pointer(path, file.read(len(LFS_SIGNATURE)))
        remedy = REMEDY if source.exists() else "Name it as OWNER/NAME[:CONFIG[:SPLIT]]."
        raise NVFP4Error(
            f"The data set {source} cannot be read ({gist(error)}). {remedy}"
        ) from None


def _table(file: Any, start: bytes, is_arrow: bool) -> Iterator[dict[str, Any]]:
    from pyarrow import ipc, parquet, struct

    if not is_arrow:
        batches = parquet.ParquetFile(file).iter_batches(_BATCH_ROWS, use_threads=False)
    elif start.startswith(_FEATHER_SIGNATURE):
        batches = map((table := ipc.open_file(file)).get_batch, range(table.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        yield from map(partial(_decoded, struct(batch.schema)), batch.to_pylist())


def _decoded(kind: Any, value: Any) -> Any:
    """A value of an Arrow type. Those of mixed types, as messages often are, are held as JSON."""
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {each.name: _decoded(each.type, value.get(each.name)) for each in kind.fields}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(kind.value_type, each) for each in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json"
    return _loads(value) if is_json else value


def _data_set(source: Path, characters: int) -> Records:
    """A folder, or a name on the hub."""
    import datasets

    name, config, split = str(source.absolute()), "", ""
    if not source.is_dir():
        name, config, split, *_ = *str(source).split(":"), "", ""
    with tempfile.TemporaryDirectory() as cache:
        if any((source / mark).exists() for mark in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        elif source.is_dir() and (files := _text_files(source, cache)):
            yield from (record for file in files for record in read_records(file, characters))
            return
        else:
            found = datasets.load_dataset(name, config or None, streaming=True, cache_dir=cache)
        found = _split(source, found, split) if isinstance(found, dict) else found
        rows = found.to_iterable_dataset() if isinstance(found, datasets.Dataset) else found
        if rows.features:  # pictures and sounds are not wanted
            rows = map(partial(_decoded, rows.features.type), rows.decode(False))
        yield from _numbered(source, rows)


def _text_files(folder: Path, cache: str) -> list[Path]:
    """Its split's files, if all are text. datasets would cut prose at every line."""
    import datasets

    root = str(folder.absolute())
    splits = datasets.load_dataset_builder(root, cache_dir=cache).config.data_files
    files = list(map(Path, _split(folder, splits)))
    if not (folder / "README.md").exists():  # a card says which files count
        others = set(datasets.data_files.resolve_pattern("**", root)).difference(*splits.values())
        if lost := sorted(Path(n).name for n in others if _suffix(Path(n)) == _suffix(files[0])):
            raise NVFP4Error(
                f"In {folder}, {files[0].name} is named like a split, so {first_few(lost)} would "
                "not be read. Rename it, or name one file."
            )
    return files if all(_suffix(file) in _TEXT for file in files) else []


def _split(source: Path, splits: Mapping[str, Any], name: str = "") -> Any:
    name = name or (str(next(iter(splits))) if len(splits) == 1 else "train")
    if name not in splits:
        raise NVFP4Error(
            f"{source} has no split {name!r}, but {first_few([*map(str, splits)], 8)}. "
            "Name one as OWNER/NAME:CONFIG:SPLIT, or name one of its files."
        )
    return splits[name]
