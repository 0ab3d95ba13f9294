"""The texts and chats in a data set's records, in the shapes that they commonly have."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.records import REMEDY, parsed, read_records

Chat = list[dict[str, str]]  # messages, each with a role and its content
Document = str | Chat

_CHAT_KEYS = ("messages", "conversations", "conversation")
_TEXT_KEY = "text"
_VAGUE_KEYS = ("content", "document", "article", "code")  # each may as well be a label
# The fields of one exchange, in the order in which they are said.
_TURN_KEYS = {
    "system": ("system", "system_prompt"),
    "user": ("instruction", "context", "prompt", "question", "query", "problem", "input"),
    "assistant": (
        "output",
        "response",
        "completion",
        "answer",
        "solution",
        "generated_solution",
        "chosen",
    ),
}
_KNOWN_KEYS = {_TEXT_KEY, *_VAGUE_KEYS, *_CHAT_KEYS}.union(*_TURN_KEYS.values())
# The fields of one message.
_CONTENT_KEYS = ("content", "value", "text", "parts")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "prompter": "user"} | dict.fromkeys(("gpt", "bot", "model"), "assistant")
_NAME_IT = "Name the column to read with --column, or a prompt's and an answer's with two."


def read_documents(source: Path, characters: int, columns: Sequence[str] = ()) -> list[Document]:
    """The documents at the start of `source`: about `characters` of them, if it has so many."""
    documents, size, prose = [], 0, Counter[str]()
    with closing(read_records(source, characters)) as records:
        for place, record in (each for at, x in records for each in _entries(at, x, columns)):
            document: Document = ""
            if record not in (None, {}, []):
                document = _chosen(record, place, columns) if columns else _document(record, place)
            if not columns and _is_in_doubt(record, document):
                prose.update({column: _prose(value) for column, value in record.items()})
            if document and str(document).strip():
                documents.append(document)
            if (size := size + max(len(str(document)), 1)) >= characters:
                break
    for column, length in prose.most_common(1):
        if length > sum(map(_length, documents)):
            raise NVFP4Error(f"{source} has more text in {column!r} than is read. {_NAME_IT}")
    if not documents:
        raise NVFP4Error(f"{source} holds no text. {REMEDY}")
    return [document[:characters] for document in documents]


def _entries(place: str, value: Any, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """A JSON value may be one record, or a table: an array, bare or under a key, or its columns."""
    if isinstance(value, dict):
        if all(isinstance(x, dict) and all(map(str.isdigit, x)) for x in value.values()):
            value = {key: list(column.values()) for key, column in value.items()}  # as pandas saves
        lists = {k: v for k, v in value.items() if isinstance(v, list) and not _is_chat(v)}
        wanted = value.keys() & (columns or _KNOWN_KEYS)
        tables = [each for each in lists.values() if isinstance(each[0], dict)]
        if not wanted and len(tables) == 1:
            value = tables[0]
        elif wanted and len(lists) == len(value) and len(set(map(len, lists.values()))) == 1:
            value = [
                dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)
            ]
    # A table, too, may have a column called `role` or `from`.
    is_chat = _is_chat(value) and any(each.keys() & _CONTENT_KEYS for each in value)
    if isinstance(value, list) and (columns or not is_chat):
        yield from ((f"{place}, entry {at}", record) for at, record in enumerate(value, 1))
    else:
        yield place, value


def _chosen(record: Any, place: str, columns: Sequence[str]) -> Document:
    """One column is the document. Several are the turns of a user and an assistant."""
    if not isinstance(record, dict):
        raise NVFP4Error(f"{place} has no columns. Drop --column, or name a table .csv.")
    chat: Chat = []
    for turn, column in enumerate(columns):
        if column not in record:
            raise NVFP4Error(f"{place} has no column {column!r}, but {list(record)}. {_NAME_IT}")
        if (messages := _messages(value := record[column])) is not None:
            chat = _continued(chat, messages)
            continue
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = "\n\n".join(value)
        if not isinstance(value, str | None):
            found = type(value).__name__
            raise NVFP4Error(f"{place} has {found} in {column!r}, not text or messages. {_NAME_IT}")
        if len(columns) == 1:
            return value or ""
        if value:
            chat.append({"role": "assistant" if turn % 2 else "user", "content": value})
    return chat


def _document(record: Any, place: str) -> Document:
    if isinstance(record, str):
        return record
    if _is_chat(record):
        return _chat(record)
    if not isinstance(record, dict):
        raise NVFP4Error(f"{place} is not a JSON object, string or list of messages. {REMEDY}")
    fields = {key.lower(): value for key, value in record.items()} | record
    exchange = _exchange(fields)
    for key in _CHAT_KEYS:
        if chat := _messages(fields.get(key)):
            roles = {message["role"] for message in chat}
            lacks = [message for message in exchange if message["role"] not in roles]
            system, answer = ([m for m in lacks if m["role"] == r] for r in ("system", "assistant"))
            return system + chat + answer
    if isinstance(text := fields.get(_TEXT_KEY), str) and text:
        return text
    vague = [fields[key] for key in _VAGUE_KEYS if isinstance(fields.get(key), str)]
    document: Document = max([*vague, exchange], key=_length)
    values = [fields[key] for key in fields.keys() & _KNOWN_KEYS]
    is_empty = values and all(not value or _messages(value) == [] for value in values)
    if not document and not is_empty:
        raise NVFP4Error(f"{place} has no text in its fields {list(record)}. {_NAME_IT}")
    return document


def _is_in_doubt(record: Any, document: Document) -> bool:
    """Whether it may be only a label or a prompt: no `text`, no chat and no whole exchange."""
    roles = set() if isinstance(document, str) else {message["role"] for message in document}
    if not isinstance(record, dict) or roles >= {"user", "assistant"}:
        return False
    return not any(
        x == document if key.lower() == _TEXT_KEY else key.lower() in _CHAT_KEYS and _messages(x)
        for key, x in record.items()
    )


def _prose(value: Any) -> int:
    """How long its strings are, at any depth, less single words."""
    length, waiting = 0, [value]
    while waiting:
        if isinstance(each := waiting.pop(), dict | list):
            waiting += each.values() if isinstance(each, dict) else each
        elif isinstance(each, str) and (" " in each or not each.isascii()):
            length += len(each)
    return length


def _length(document: Document) -> int:
    return len(document) if isinstance(document, str) else sum(len(m["content"]) for m in document)


def _messages(value: Any) -> Chat | None:
    """None for what is no chat. A table's cell holds one as JSON, or as Python prints it."""
    if isinstance(value, str) and value.startswith("[{'"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(re.sub(r"\}\s+\{'", "}, {'", value))  # NumPy prints no commas
    value = parsed(value) if isinstance(value, str) else value
    return _chat(value) if _is_chat(value) else None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(message, dict) and ("role" in message or "from" in message) for message in value
    )


def _chat(messages: list[dict[str, Any]]) -> Chat:
    """Messages without text, such as calls of tools, are dropped."""
    chat = []
    for message in messages:
        role = str(message.get("role") or message.get("from")).lower()
        content, thought = _first_of(message, _CONTENT_KEYS), _first_of(message, _THOUGHT_KEYS)
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if isinstance(thought, str):
            texts.insert(0, f"<think>\n{thought}\n</think>\n")
        if text := "\n".join(each for each in texts if isinstance(each, str)):
            chat.append({"role": _ROLES.get(role, role), "content": text})
    return chat


def _first_of(message: dict[str, Any], keys: Sequence[str]) -> Any:
    return next(filter(None, map(message.get, keys)), None)


def _exchange(record: dict[str, Any]) -> Chat:
    """From fields such as `prompt` and `completion`, which may hold text or messages."""
    chat: Chat = []
    for role, keys in _TURN_KEYS.items():
        values = [(record[key], _messages(record[key])) for key in keys if record.get(key)]
        if texts := [text for text, messages in values if isinstance(text, str) and not messages]:
            chat.append({"role": role, "content": "\n\n".join(dict.fromkeys(texts))})
        for _, messages in values:
            chat = _continued(chat, messages or [])
    return chat


def _continued(chat: Chat, messages: Chat) -> Chat:
    """A column such as `chosen` often repeats the prompt."""
    return messages if messages[: len(chat)] == chat else chat + messages
