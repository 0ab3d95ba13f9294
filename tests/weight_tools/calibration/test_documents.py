import gzip
import json
from pathlib import Path

import datasets
import pytest
from datasets import Json, Value

from nvfp4_linear.errors import NVFP4Error
from weight_tools.calibration.documents import read_documents

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
PARTS = [{"type": "image_url"}, {"type": "text", "text": "Hi"}]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:aa\nsize 12\n"
TEXTS = ['One, "two";\nthree', None, "Café"]
SYSTEM = {"role": "system", "content": "Be kind"}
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
        ({"prompt": "Hi", "chosen": CHAT, "rejected": CHAT[:1]}, CHAT),
        ({"prompt": json.dumps(CHAT[:1]), "completion": str(CHAT[1:])}, CHAT),
        ({"prompt": "Hi", "question": "Hi", "response": "Yes"}, CHAT),
        ({"system": "Be kind", "conversations": CHAT}, [SYSTEM, *CHAT]),
        ({"system": "Be kind", "conversations": [SYSTEM, *CHAT]}, [SYSTEM, *CHAT]),
        ({"role": "pirate", "messages": CHAT}, CHAT),
        ({"messages": CHAT[:1], "response": "Yes"}, CHAT),
        ({"code": "en", "problem": "Hi", "generated_solution": "Yes"}, CHAT),
        ({"messages": [], "text": "", "content": "code"}, "code"),
        ([{"role": "prompter", "text": "Hi"}, {"role": "model", "parts": [{"text": "Yes"}]}], CHAT),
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
    for indent in None, 1:
        path.write_text(json.dumps([{"url": "http://x", "text": "a"}], indent=indent))
        assert read_documents(path, 1000) == ["a"]
    like_json = "[1] {A title}\nProse.", '{"Quoted" words}\nProse.', "PAR1 is a receptor."
    for prose in *like_json, "Yes, text\nNo, code", "id,text\nProse.", "1,000\n2,000", "a,b":
        path.write_text(prose)
        assert read_documents(path, 1000) == [prose]


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 1000)
    (tmp_path / "b.jsonl").write_text('{"text": "0123456789"}\n' * 100 + "broken")
    assert read_documents(tmp_path / "a.txt", 30) == ["a" * 30]
    assert read_documents(tmp_path / "b.jsonl", 30) == ["0123456789"] * 3
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": "a" * 1000}))
    assert read_documents(tmp_path / "long.jsonl", 30) == ["a" * 30]
    lines = gzip.compress(b'{"text": "0123456789"}\n' * 10**5)
    (tmp_path / "c.json.gz").write_bytes(lines[:-20])  # its end would be refused
    assert read_documents(tmp_path / "c.json.gz", 30) == ["0123456789"] * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.bin", b"PAR1\0\0", "is a binary file"),
        ("a.parquet", b"PAR1\0\0", "data set .* cannot be read"),
        ("a.txt", POINTER, "Git LFS pointer"),
        ("a.parquet", POINTER, "Git LFS pointer"),
        ("a.csv", b"id,review\n1,Good", r"fields \['id', 'review'\].*--column"),
        ("a.csv", b"id,text\n1,Yes, and no", "line 2 is not valid CSV .3 fields"),
        ("a.csv", b'id,text\n1,"Yes\n2,No', "not valid CSV"),
        ("a.json", b'[\n{"text": "a"},\n', "not valid JSON"),
        ("a.jsonl", b'{"problem": "Why?", "proof": "It is so."}', "more text in 'proof'"),
        ("a.jsonl", b'{"prompt": "Hi", "answers": [{"a": "It is so."}]}', "more text in 'answers'"),
        ("a.jsonl", b'{"system": "Be kind", "messages": "USER: Hi"}', "more text in 'messages'"),
        ("a.jsonl", b'{"prompt": "Hi", "completion": ["It is so."]}', "more text in 'completion'"),
        ("a.jsonl", b'{"text": null, "code": "en", "body": "It is so."}', "more text in 'body'"),
        ("a.txt", b"id,review\n1,Good", r"fields \['id', 'review'\].*--column"),
        ("a.txt", b"caf\xe9 au lait", "cannot be read as text"),
        ("a.txt.gz", gzip.compress(b"cut short")[:-9], "cannot be read as text"),
        ("a.json.gz", POINTER, "Git LFS pointer"),
        ("a.csv", b"code,body\nen,It lives in the sea.", "more text in 'body'"),
        ("a.json", b'{\n"text": ' + b"1" * 5000 + b"}", "not valid JSON"),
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


def test_a_table_gives_the_same_texts_however_it_is_saved(tmp_path):
    table = datasets.Dataset.from_dict({"url": ["http://x"] * 3, "text": TEXTS})
    frame, rows = table.to_pandas(), table.to_list()
    frame.to_csv(tmp_path / "a.csv.gz")
    frame.to_csv(tmp_path / "b.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame.rename(columns=str.title).to_csv(tmp_path / "c.tsv", sep="\t", encoding="utf-16")
    frame.to_parquet(tmp_path / "d [1].parquet")
    frame.to_parquet(tmp_path / "e.parquet.gzip", compression="gzip")
    (tmp_path / "f.parquet.gz").write_bytes(gzip.compress(frame.to_parquet()))
    frame.to_csv(tmp_path / "unzipped.csv.gz", compression=None)
    frame.to_csv(tmp_path / "commas.txt")
    frame.to_csv(tmp_path / "excel.txt", sep="\t", encoding="utf-16", lineterminator="\r\n")
    frame.to_feather(tmp_path / "feather.arrow")
    frame.to_json(tmp_path / "pandas.json")
    for kind, write in {"csv": table.to_csv, "jsonl": table.to_json}.items():
        (tmp_path / kind).mkdir()
        write(tmp_path / kind / f"train.{kind}")
    (tmp_path / "array.jsonl").write_text(json.dumps(rows))
    (tmp_path / "wrapped.json").write_text(json.dumps({"version": 1, "data": rows}, indent=1))
    (tmp_path / "columns.json").write_text(json.dumps(table.to_dict()))
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "clone").mkdir()
    frame.to_parquet(tmp_path / "clone/train.parquet")
    frame[:1].to_parquet(tmp_path / "clone/test.parquet")
    for path in [*tmp_path.iterdir(), *tmp_path.glob("saved/*.arrow")]:
        assert read_documents(path, 1000) == [TEXTS[0], TEXTS[2]], path


def test_empty_records_are_skipped(tmp_path):
    records = [None, {"text": "a"}, {}, {"text": float("nan")}, [], {"text": "b"}]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, records)))
    for path in tmp_path.iterdir():
        assert read_documents(path, 1000) == read_documents(path, 1000, ["text"]) == ["a", "b"]


def test_a_tsv_need_not_be_quoted(tmp_path):
    texts = ['"Yes," he said', '"Why', "not?"]
    (path := tmp_path / "a.tsv").write_text("".join(f"{x}\tid\n" for x in ["text", *texts]))
    assert read_documents(path, 1000) == texts


def test_a_folders_files_are_read_as_each_is_alone(tmp_path):
    (tmp_path / "a.txt").write_text("def f():\n\n    pass", encoding="utf-8-sig")
    (tmp_path / "b.txt").write_text('{"text": "Café"}', encoding="utf-16")
    assert read_documents(tmp_path, 1000) == ["def f():\n\n    pass", "Café"]


@pytest.mark.parametrize("kind", [Json(), {"role": Value("string"), "content": Json()}])
def test_messages_of_mixed_types_are_decoded(tmp_path, kind):
    chats = [[{"role": "user", "content": PARTS}, CHAT[1]], CHAT]
    features = datasets.Features({"messages": datasets.List(kind)})
    table = datasets.Dataset.from_dict({"messages": chats}, features)
    table.to_parquet(tmp_path / "clone/train.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in [*tmp_path.iterdir(), *tmp_path.glob("*/*.parquet"), *tmp_path.glob("*/*.arrow")]:
        assert read_documents(path, 1000) == [CHAT, CHAT], path


def test_a_table_may_hold_chats_as_python_prints_them(tmp_path):
    chats = [CHAT, [CHAT[0], {"role": "assistant", "content": "It's {a}\n{b} " * 9}]]
    table = datasets.Dataset.from_dict({"messages": chats})
    table.to_csv(tmp_path / "arrays.csv")
    table.to_pandas().map(list).to_csv(tmp_path / "lists.csv")
    for path in tmp_path.iterdir():
        assert read_documents(path, 1000) == read_documents(path, 1000, ["messages"]) == chats


def test_one_long_title_does_not_refuse_a_table(tmp_path):
    (path := tmp_path / "a.tsv").write_text(
        "title\tprompt\nA long one\tHi\n \t \nB\tA, b, c; and d"
    )
    assert [chat[0]["content"] for chat in read_documents(path, 1000)] == ["Hi", "A, b, c; and d"]


@pytest.mark.parametrize("name", ["train.txt", "train.csv", "train.parquet"])
def test_a_clone_without_its_large_files_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(NVFP4Error, match=f"{name} is a Git LFS pointer"):
        read_documents(tmp_path, 1000)


def test_columns_are_chosen_by_name(tmp_path):
    record = {"text": "other", "q": "Hi", "a": "Yes", "turns": json.dumps(CHAT), "id": 1}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_documents(path, 1000, ["a"]) == ["Yes"]
    assert read_documents(path, 1000, ["q", "a"]) == read_documents(path, 1000, ["turns"]) == [CHAT]
    assert read_documents(path, 1000, ["q", "turns"]) == [CHAT]
    (mail := tmp_path / "b.json").write_text(json.dumps([{"from": "Al", "text": "Hi"}] * 2))
    assert read_documents(mail, 1000, ["text"]) == ["Hi", "Hi"]
    for column, message in ("b", "no column 'b', but .'text', 'q'"), ("id", "has int in 'id'"):
        with pytest.raises(NVFP4Error, match=message):
            read_documents(path, 1000, [column])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_kept(tmp_path, key):
    (path := tmp_path / "a.jsonl").write_text(json.dumps([CHAT[1] | {key: "Hm"}]))
    assert read_documents(path, 1000)[0][0]["content"] == "<think>\nHm\n</think>\n\nYes"


def test_a_hub_name_is_streamed_only_as_far_as_needed(work, monkeypatch):
    def load_dataset(name, config, streaming, cache_dir):
        assert (name, config, streaming) == ("owner/name", "en", True)
        rows = datasets.Dataset.from_dict({"messages": [CHAT, None], "other": [None, "unread"]})
        return dict.fromkeys(["train_sft", "test_sft"], rows.to_iterable_dataset())

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_documents(Path("owner/name:en:test_sft"), 10) == [CHAT]
    with pytest.raises(NVFP4Error, match="no split 'train', but train_sft, test_sft"):
        read_documents(Path("owner/name:en"), 10)
    with pytest.raises(NVFP4Error, match="No such file"):
        read_documents(Path("owner/name.jsonl"), 10)


@pytest.mark.parametrize("name", ["test_results.txt", "train_log.txt"])
def test_a_file_that_is_named_like_a_split_does_not_hide_the_others(tmp_path, name):
    for each in name, "essay.txt":
        (tmp_path / each).write_text(f"Words of {each}")
    with pytest.raises(NVFP4Error, match=f"{name} is named like a split, so essay.txt would not"):
        read_documents(tmp_path, 1000)
    (tmp_path / "essay.txt").rename(tmp_path / "dataset_info.json")
    assert read_documents(tmp_path, 1000) == [f"Words of {name}"]
