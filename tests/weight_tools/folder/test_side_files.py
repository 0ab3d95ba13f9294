import json

from tests.weight_tools.support import contents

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
        (source / name).write_text(name)
    report = json.loads(quantize(source, "--json"))
    copied = {name: data for name, data in contents(work / "tiny-nvfp4").items() if data}
    del copied["config.json"], copied["model.safetensors"]
    assert copied == {name: name.encode() for name in WANTED}
    assert report["files_not_copied"] == UNWANTED


def test_links_to_files_become_files_and_links_to_folders_are_reported(quantize, source, work):
    (work / "blob").write_text("{}")
    (source / "tokenizer.json").symlink_to("../blob")
    (source / "loop").symlink_to("..")
    assert json.loads(quantize(source, "--json"))["files_not_copied"] == ["loop"]
    assert not (work / "tiny-nvfp4/tokenizer.json").is_symlink()
    assert (work / "tiny-nvfp4/tokenizer.json").read_text() == "{}"


def test_a_broken_link_is_refused_by_name(refusal, source):
    (source / "vocab.txt").symlink_to("gone")
    assert "vocab.txt" in refusal(source)


def test_the_models_own_code_is_never_run(quantize, source, work):
    (source / "custom.py").write_text("open('ran', 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (source / "config.json").write_text(json.dumps(config))
    quantize(source)
    assert not (work / "ran").exists()
