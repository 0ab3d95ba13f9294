"""The record of finished steps, from which an interrupted run resumes.

One JSON value a line: the job's fingerprint, then an entry for each step. Nothing is flushed to
disk on its account. An entry has its tensors' checksums instead, so a power cut only loses work.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    step: int
    checksums: dict[str, int]
    figures: list[float]  # what the step measured


class Journal:
    def __init__(self, path: Path, fingerprint: str) -> None:
        """Open the journal of this job. That of any other job is forgotten."""
        self._path = path
        self.entries: dict[int, Entry] = {}
        first, *lines = (path.read_bytes() if path.exists() else b"").split(b"\n")
        if first != (heading := json.dumps(fingerprint).encode()):
            path.write_bytes(heading)
            return
        for line in lines:
            with suppress(ValueError, TypeError):  # a line that was cut short
                entry = Entry(*json.loads(line))
                self.entries[entry.step] = entry

    def add(self, entry: Entry) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps(entry))
        self.entries[entry.step] = entry
