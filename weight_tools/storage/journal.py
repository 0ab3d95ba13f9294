"""The record of finished steps, from which an interrupted run resumes.

The first line is the job's fingerprint. Each other is a step's entry in JSON, after the checksum of
that line. Nothing is flushed to disk on the journal's account: an entry also has its tensors'
checksums, so a power cut only loses work.
"""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

from nvfp4_linear.errors import NVFP4Error


class TransientError(NVFP4Error):
    """Proves nothing about the model. The same command may yet succeed, so the journal is kept."""


class Entry(NamedTuple):
    step: int
    checksums: dict[str, int]
    figures: list[float]  # what the step measured


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._fingerprint = b""
        self.entries: dict[int, Entry] = {}

    def open(self, fingerprint: str) -> None:
        """Read the entries of this job. Those of any other job are forgotten."""
        self._fingerprint = fingerprint.encode()
        first, *lines = self._read().split(b"\n")
        if first != self._fingerprint:
            self.clear()
            return
        for line in lines:
            checksum, _, text = line.partition(b" ")
            if checksum == self._checksum(text):
                entry = Entry(*json.loads(text))
                self.entries[entry.step] = entry

    def add(self, entry: Entry) -> None:
        text = json.dumps(entry).encode()
        with self._path.open("ab") as file:
            file.write(b"\n%s %s" % (self._checksum(text), text))
        self.entries[entry.step] = entry

    def clear(self) -> None:
        self._path.write_bytes(self._fingerprint)
        self.entries = {}

    def records_work(self) -> bool:
        """Of whichever job, and whether or not it has been opened."""
        return b"\n" in self._read()

    def _read(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else b""

    def _checksum(self, text: bytes) -> bytes:
        return b"%08x" % zlib.crc32(self._fingerprint + text)
