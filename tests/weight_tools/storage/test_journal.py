import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from weight_tools.storage.journal import Entry, Journal

checksums = st.dictionaries(st.text(max_size=8), st.integers(0, 2**32 - 1), max_size=3)
steps = st.lists(st.tuples(checksums, st.lists(st.floats(allow_nan=False), max_size=2)), max_size=6)


def reopened(written, damage=bytes, fingerprint="job"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal")
        (journal := Journal(path)).open("job")
        for number, step in enumerate(written):
            journal.add(Entry(number, *step))
        path.write_bytes(damage(path.read_bytes()))
        (again := Journal(path)).open(fingerprint)
        return journal.entries, again.entries


@given(steps)
def test_entries_are_read_back_by_the_same_job_only(written):
    entries, found = reopened(written)
    assert found == entries
    assert reopened(written, fingerprint="another")[1] == {}


@given(steps, st.data())
def test_damage_costs_only_the_lines_that_it_touches(written, data):
    touched = []

    def damage(content):
        start = data.draw(st.integers(len("job"), len(content)))
        end = data.draw(st.integers(start, len(content)))
        touched.append(content[start:end].count(b"\n") + 1)
        garbage = data.draw(st.binary(max_size=8))
        return content[:start] + b"\n" * (start == len("job")) + garbage + content[end:]

    entries, found = reopened(written, damage)
    assert found.items() <= entries.items()
    assert len(found) >= len(entries) - touched[0]
