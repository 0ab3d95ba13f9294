"""The texts and chats in a data set's records, in the shapes that they commonly have."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.records import REMEDY, parsed, read_records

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
_KNOWN_KEYS = {*_TEXT_KEYS, *_CHAT_KEYS, *(key for keys in _TURN_KEYS.values() for key in keys)}
_NAME_IT = "Name the column to read with --column, or a prompt's and an answer's with two."


def read_documents(source: Path, characters: int, columns: Sequence[str] = ()) -> list[Document]:
    """The documents at the start of `source`: about `characters` of them, if it has so many."""
    documents, size = [], 0
    for place, value in read_records(source, characters):
        for where, record in _entries(place, value, columns):
            document = _chosen(record, where, columns) if columns else _document(record, where)
            if document and str(document).strip():
                documents.append(document)
            if (size := size + max(len(str(document)), 1)) >= characters:
                break
        if size >= characters:
            break
    if not documents:
        raise NVFP4Error(f"{source} holds no text. {REMEDY}")
    return documents


def _entries(place: str, value: Any, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """A JSON value may be one record, or a table: an array, bare or under a key, or its columns."""
    if isinstance(value, dict):
        lists = {k: v for k, v in value.items() if isinstance(v, list) and not _is_chat(v)}
        wanted = value.keys() & (columns or _KNOWN_KEYS)
        tables = [each for each in lists.values() if isinstance(each[0], dict)]
        if not wanted and len(tables) == 1:
            value = tables[0]
        elif wanted and len(lists) == len(value) and len(set(map(len, lists.values()))) == 1:
            value = [
                dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)
            ]
    if isinstance(value, list) and not _is_chat(value):
        yield from ((f"{place}, entry {at}", record) for at, record in enumerate(value, 1))
    else:
        yield place, value


def _chosen(record: Any, place: str, columns: Sequence[str]) -> Document:
    """One column is the document. Several are the turns of a user and an assistant."""
    if not isinstance(record, dict):
        raise NVFP4Error(f"{place} has no columns. Drop --column.")
    chat: Chat = []
    for turn, column in enumerate(columns):
        if column not in record:
            raise NVFP4Error(f"{place} has no column {column!r}, but {list(record)}. {_NAME_IT}")
        if (messages := _messages(value := record[column])) is not None:
            chat += messages
        elif not isinstance(value, str | None):
            found = type(value).__name__
            raise NVFP4Error(f"{place} has {found} in {column!r}, not text or messages. {_NAME_IT}")
        elif len(columns) == 1:
            return value or ""
        elif value:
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
    for key in _CHAT_KEYS:
        if (messages := _messages(fields.get(key))) is not None:
            return messages
    for key in _TEXT_KEYS:
        if isinstance(fields.get(key), str):
            return fields[key]
    chat, known = _exchange(fields), fields.keys() & _KNOWN_KEYS
    if not chat and (not known or any(fields[key] for key in known)):
        raise NVFP4Error(f"{place} has no text in its fields {list(record)}. {_NAME_IT}")
    if not all(known & {*_TURN_KEYS[role]} for role in ("user", "assistant")):
        taken = sum(len(message["content"]) for message in chat)
        for key, value in record.items():  # the other side may be there under an unknown name
            is_prose = isinstance(value, str) and (" " in value or not value.isascii())
            if chat and is_prose and key.lower() not in known and len(value) > taken:
                raise NVFP4Error(
                    f"{place} has more text in {key!r} than in {sorted(known)}. {_NAME_IT}"
                )
    return chat


def _messages(value: Any) -> Chat | None:
    """None for what is no chat. A table's cell holds one as JSON."""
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
        content = message.get("content") or message.get("value")
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if isinstance(thought := message.get("reasoning_content"), str) and thought:
            texts.insert(0, f"<think>\n{thought}\n</think>\n")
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
