"""A model's tokenizer, loaded without any code from the model's folder."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoTokenizer

from nvfp4_linear.checkpoint.files import CONFIG
from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.documents import Chat, Document
from weight_tools.storage.side_files import copy_files, find_side_files, is_loaded
from weight_tools.terminal import gist

TEMPLATE_SECONDS = 5.0  # a template is a program, and may loop
TEMPLATE_CHARACTERS = 10**6  # that it may add, beyond ten times the chat's own
PIECE_CHARACTERS = 2**22  # tokenized at once, which takes about a hundred bytes for each
_MARK = "MESSAGE"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = [name for name in find_side_files(folder, ()).wanted if is_loaded(name)]
        try:
            with tempfile.TemporaryDirectory() as clean:  # transformers reads only plain UTF-8
                copy_files([CONFIG, *names], folder, Path(clean))
                self._inner = AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
            plain, marked = self._encode("a"), self._inner.encode("a")
            start = marked.index(plain[0])
        except Exception as error:  # transformers has no one error for a bad tokenizer
            raise NVFP4Error(
                f"{folder} has no tokenizer that loads without the model's own code "
                f"({gist(error)}). Put the model's tokenizer.json and tokenizer_config.json there."
            ) from None
        self.opening: list[int] = marked[:start]  # what every sequence starts with, if anything

    def __len__(self) -> int:
        return len(self._inner)

    def encode(self, document: Document) -> list[int]:
        """Without the opening, and with whatever marks the document's end."""
        if isinstance(document, str):
            text = document
        elif (formatted := self._format(document)) is not None:
            return self._encode_formatted(formatted)
        else:
            text = "\n\n".join(message["content"] for message in document)
        end = self._inner.eos_token_id
        return self._encode(text) + ([] if end is None else [end])

    def chat_opening(self) -> list[int] | None:
        """The tokens between the opening and a user's first word; None without a chat template."""
        formatted = self._format([{"role": "user", "content": _MARK}]) or ""
        before, found, _ = formatted.rpartition(_MARK)
        return self._encode_formatted(before) if found else None

    def ordinary_tokens(self) -> list[int]:
        added = {*self._inner.all_special_ids, *self._inner.added_tokens_decoder}
        return [token for token in range(len(self)) if token not in added]

    def _format(self, chat: Chat) -> str | None:
        """None if there is no template, or it refuses these roles."""
        try:
            with _cpu_limit(TEMPLATE_SECONDS):
                text = self._inner.apply_chat_template(chat, tokenize=False)
        except TimeoutError:
            raise self._past_limit(f"{TEMPLATE_SECONDS:g} s") from None
        except Exception:
            return None
        if len(text) > TEMPLATE_CHARACTERS + 10 * len(str(chat)):
            raise self._past_limit(f"{TEMPLATE_CHARACTERS:,} added characters")
        return text

    def _past_limit(self, limit: str) -> NVFP4Error:
        return NVFP4Error(
            f"The chat template in {self._folder} passed the limit of {limit} on one chat. Correct "
            "or remove it."
        )

    def _encode_formatted(self, text: str) -> list[int]:
        tokens, start = self._encode(text), len(self.opening)
        return tokens[start:] if tokens[:start] == self.opening else tokens

    def _encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        tokens = []
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            tokens += self._inner.encode(piece, add_special_tokens=False, verbose=False)
        return tokens


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TimeoutError

    previous = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
