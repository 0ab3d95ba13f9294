"""Read plain text, JSON Lines or JSON, in the shapes that data sets are commonly saved in."""

import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.files import as_text

Chat = list[dict[str, str]]  # messages, each with a role and its content
Document = str | Chat

_TEXT_KEYS = ("text", "content", "document", "article", "code")
_CHAT_KEYS = ("messages", "conversations", "conversation")
# The fields of one exchange, in the order in which they are said.
_TURN_KEYS = {
    "system": ("system", "system_prompt"),
    "user": ("instruction", "context", "prompt", "question", "query", "problem", "input"),
    "assistant": ("output", "response", "completion", "answer", "solution", "chosen"),
}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_REMEDY = 'Give UTF-8 text, or JSON Lines with "text" or "messages" in each line.'


def read_documents(path: Path, characters: int) -> list[Document]:
    """The documents at the start of a file: about `characters` of them, if it has so many."""
    documents, size = [], 0
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for document in _documents(path, as_text(file), characters):
                documents.append(document)
                if (size := size + len(str(document))) >= characters:
                    break
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise NVFP4Error(f"{path} cannot be read as text ({error}). {_REMEDY}") from None
    except OSError as error:
        raise NVFP4Error(f"{path} cannot be read: {error.strerror}. Name a text file.") from None
    if not (documents := [each for each in documents if each and str(each).strip()]):
        raise NVFP4Error(f"{path} holds no text. {_REMEDY}")
    return documents


def _documents(path: Path, file: TextIO, characters: int) -> Iterator[Document]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    head = file.read(characters)
    if "\0" in head:
        raise NVFP4Error(f"{path} is a binary file. {_REMEDY}")
    first_line = head.lstrip().partition("\n")[0]
    is_lines = isinstance(_parsed(first_line), dict)
    if suffix == ".json" and (whole := _parsed(head := head + file.read())) is not None:
        records = whole if isinstance(whole, list) and not _is_chat(whole) else [whole]
        yield from (_document(r, f"{path}, entry {at}") for at, r in enumerate(records, 1))
    elif is_lines or suffix in (".json", ".jsonl", ".ndjson"):
        lines = itertools.chain(io.StringIO(head + file.readline()), file)
        for at, line in enumerate(lines, 1):
            if line.strip():
                yield _document(_parsed(line), f"{path}, line {at}")
    else:
        yield head


def _parsed(text: str) -> Any:
    """None for what is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _document(record: Any, place: str) -> Document:
    if isinstance(record, str):
        return record
    if _is_chat(record):
        return _chat(record)
    if not isinstance(record, dict):
        raise NVFP4Error(f"{place} is not a JSON object, string or list of messages. {_REMEDY}")
    for key in _CHAT_KEYS:
        if _is_chat(record.get(key)):
            return _chat(record[key])
    for key in _TEXT_KEYS:
        if isinstance(record.get(key), str):
            return record[key]
    if chat := _exchange(record):
        return chat
    raise NVFP4Error(f"{place} has no text in its fields {list(record)}. {_REMEDY}")


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict) and ("role" in message or "from" in message) for message in value
    )


def _chat(messages: list[dict[str, Any]]) -> Chat:
    """Messages without text, such as calls of tools, are dropped."""
    chat = []
    for message in messages:
        role = str(message.get("role") or message.get("from")).lower()
        content = message.get("content") or message.get("value")
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if text := "\n".join(each for each in texts if isinstance(each, str)):
            chat.append({"role": _ROLES.get(role, role), "content": text})
    return chat


def _exchange(record: dict[str, Any]) -> Chat:
    """From fields such as `prompt` and `completion`, which may hold text or messages."""
    chat: Chat = []
    for role, keys in _TURN_KEYS.items():
        values = [record[key] for key in keys if record.get(key)]
        if texts := [value for value in values if isinstance(value, str)]:
            chat.append({"role": role, "content": "\n\n".join(texts)})
        chat += [message for value in values if _is_chat(value) for message in _chat(value)]
    return chat
