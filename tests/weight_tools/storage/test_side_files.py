import json

import pytest

from tests.weight_tools.support import INDEX, contents

WANTED = [
    "1_Pooling/config.json",
    "2_Dense/model.safetensors",
    "LICENSE",
    "additional_chat_templates/tools.jinja",
    "chat_template.jinja",
    "generation_config.json",
    "modeling_custom.py",
    "tokenizer.model",
]
UNWANTED = [
    "checkpoint-500/config.json",
    "consolidated.safetensors",
    "model.gguf",
    "onnx/config.json",
    "onnx/model.onnx",
    "original/consolidated.00.pth",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


def test_side_files_come_along_and_other_weights_are_reported(quantize, source, work):
    for name in (*WANTED, *UNWANTED, ".git/HEAD", ".gitattributes"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps({name: 0}))
    report = json.loads(quantize(source, "--json"))
    copied = {name: data for name, data in contents(work / "tiny-nvfp4").items() if data}
    del copied["config.json"], copied["model.safetensors"]
    assert copied == {name: json.dumps({name: 0}).encode() for name in WANTED}
    assert report["files_not_copied"] == UNWANTED


def test_links_to_files_become_files_and_links_to_folders_are_reported(quantize, source, work):
    (work / "blob").write_text("{}")
    (source / "tokenizer.json").symlink_to("../blob")
    (source / "loop").symlink_to("..")
    assert json.loads(quantize(source, "--json"))["files_not_copied"] == ["loop"]
    assert not (work / "tiny-nvfp4/tokenizer.json").is_symlink()
    assert (work / "tiny-nvfp4/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize(
    "name", ["README.md", "tokenizer.json", "config.json", "hf_quant_config.json", INDEX]
)
def test_a_broken_link_is_refused_by_name(refusal, source, name):
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to("gone")
    assert f"{name} is a broken link. Fetch it again" in refusal(source)


@pytest.mark.parametrize("name", ["merges.txt", "qwen.tiktoken", "2_Dense/model.safetensors"])
def test_a_git_lfs_pointer_is_refused_only_for_a_file_that_is_needed(
    quantize, refusal, source, name
):
    pointer = "version https://git-lfs.github.com/spec/v1"
    (source / "banner.png").write_text(pointer)
    quantize(source, "-o", "out")
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_text(pointer)
    assert f"{name} is a Git LFS pointer" in refusal(source)


@pytest.mark.parametrize(
    ("name", "encoding"), [("generation_config.json", "utf-8-sig"), ("tokenizer.json", "utf-16")]
)
def test_json_that_loaders_read_is_checked_and_cleaned(
    quantize, refusal, source, work, name, encoding
):
    (source / "results.json").write_text("{}\n{}")
    (source / name).write_text('{"a": ')
    assert f"{name} is not valid JSON" in refusal(source)
    clean = '{\n  "é": "\\r\\n"\n}\n'
    (source / name).write_text(clean, encoding=encoding, newline="\r\n")
    quantize(source)
    assert (work / "tiny-nvfp4" / name).read_bytes() == clean.encode()


def test_the_models_own_code_is_never_run(quantize, source, work):
    (source / "custom.py").write_text("open('ran', 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (source / "config.json").write_text(json.dumps(config))
    quantize(source)
    assert not (work / "ran").exists()


@pytest.mark.parametrize("name", ["merges.txt", "vocab.txt", "additional_chat_templates/a.jinja"])
def test_text_that_loaders_read_is_checked_and_cleaned(quantize, refusal, source, work, name):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_text("é b\n", "latin-1")
    assert f"{name} is not Unicode text" in refusal(source)
    (source / name).write_text("é b\n", "utf-16", newline="\r\n")
    quantize(source)
    assert (work / "tiny-nvfp4" / name).read_bytes() == "é b\n".encode()
