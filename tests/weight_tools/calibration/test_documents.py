import gzip
import json

import pytest

from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.documents import read_documents

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
PARTS = [{"type": "image_url"}, {"type": "text", "text": "Hi"}]
CALL = {"role": "assistant", "content": None, "tool_calls": []}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("bare", "bare"),
        ({"id": 3, "text": "a\u2028b"}, "a\u2028b"),
        ({"content": "code"}, "code"),
        (CHAT, CHAT),
        ({"prompt": "Hi", "messages": CHAT}, CHAT),
        ({"messages": [{"role": "user", "content": PARTS}, CALL, CHAT[1]]}, CHAT),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
            CHAT,
        ),
        ({"instruction": "Hi", "input": "", "output": "Yes"}, CHAT),
        ({"prompt": "Hi", "completion": "Yes"}, CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
    ],
)
def test_records_are_read_from_lines_or_an_array(tmp_path, record, expected):
    line = json.dumps(record, ensure_ascii=False)
    (tmp_path / "a.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n{line}".encode())
    (tmp_path / "b.json").write_text(json.dumps([record, record], indent=2))
    (tmp_path / "c.json").write_text(f"{line}\n{line}\n", encoding="utf-16")
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress(f"{line}\n{line}\n".encode()))
    for path in tmp_path.iterdir():
        assert read_documents(path, 1000) == [expected, expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "opener"), [("a.txt", open), ("a.txt.gz", gzip.open)])
def test_every_unicode_encoding_gives_the_same_text(tmp_path, name, opener, encoding):
    with opener(tmp_path / name, "wt", encoding=encoding, newline="\r\n") as file:
        file.write("Café\n模型 🦞")
    assert read_documents(tmp_path / name, 1000) == ["Café\n模型 🦞"]


def test_a_file_of_another_name_is_judged_by_its_first_line(tmp_path):
    path = tmp_path / "data.txt"
    path.write_text('{"text": "a"}\n{"text": "b"}')
    assert read_documents(path, 1000) == ["a", "b"]
    path.write_text("[1] {A title}\nProse.")
    assert read_documents(path, 1000) == ["[1] {A title}\nProse."]


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 1000)
    (tmp_path / "b.jsonl").write_text('{"text": "0123456789"}\n' * 100 + "broken")
    assert read_documents(tmp_path / "a.txt", 30) == ["a" * 30]
    assert read_documents(tmp_path / "b.jsonl", 30) == ["0123456789"] * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.parquet", b"PAR1\0\0", "is a binary file"),
        ("a.txt", b"caf\xe9 au lait", "cannot be read as text"),
        ("a.txt.gz", b"plain", "cannot be read as text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"label": 1}', r"line 1 has no text in its fields \['label'\]"),
        ("absent.txt", None, "No such file"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(NVFP4Error, match=message):
        read_documents(tmp_path / name, 1000)
