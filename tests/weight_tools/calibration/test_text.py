import json

import pytest
import torch

from nvfp4_linear.errors import NVFP4Error
from tests.weight_tools.tiny import CHARACTERS, CONTEXT, SPECIAL, open_model, write_tiny
from weight_tools.calibration import tokenizer
from weight_tools.calibration.text import text_windows


@pytest.fixture
def model(tmp_path):
    return open_model(write_tiny(tmp_path / "tiny"))


def spelled(windows):
    return ["".join([*SPECIAL, *CHARACTERS][token] for token in each) for each in windows.tolist()]


def test_windows_are_spread_over_the_text_and_each_is_opened(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "PIECE_CHARACTERS", 50)
    (path := tmp_path / "a.txt").write_text("".join(c * (CONTEXT - 1) for c in "abcdef"))
    windows = text_windows(model, path, 3 * CONTEXT, 0, "--text")
    assert spelled(windows) == ["<s>" + c * (CONTEXT - 1) for c in "ace"]


def test_chats_go_through_the_template_if_there_is_one(model, tmp_path):
    chat = [{"role": "user", "content": "who is it"}, {"role": "assistant", "content": "it is me"}]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat}))
    windows = text_windows(model, path, 1000, 0, "--text")
    assert spelled(windows) == ["<s><user>who is it</s><assistant>it is me</s>"]
    (model.weights.folder / "chat_template.jinja").unlink()
    assert spelled(text_windows(model, path, 1000, 0, "--text")) == ["<s>who is it\n\nit is me</s>"]


def test_written_text_follows_its_seed_and_holds_chats(tmp_path, device):
    model, state = open_model(write_tiny(tmp_path), device), torch.get_rng_state()
    first, again, other = (text_windows(model, None, 8 * CONTEXT, s, "--text") for s in (1, 1, 2))
    assert first.shape == (8, CONTEXT)
    assert first.equal(again)
    assert not first.equal(other)
    assert first[:, 1].tolist().count(SPECIAL.index("<user>")) == 2
    assert torch.get_rng_state().equal(state)
    assert all(parameter.is_meta for parameter in model.blocks.parameters())


def test_a_model_too_large_to_write_is_told_what_to_do(model, monkeypatch):
    monkeypatch.setattr("weight_tools.calibration.text.free_bytes", lambda _: 1000)
    with pytest.raises(NVFP4Error, match=r"1.0 kB is free. Give a text file with --text"):
        text_windows(model, None, 1000, 0, "--text")


def test_too_little_text_and_a_missing_tokenizer_are_refused(model, tmp_path):
    (path := tmp_path / "a.txt").write_text("abc")
    with pytest.raises(NVFP4Error, match="only 4 tokens"):
        text_windows(model, path, 1000, 0, "--text")
    (model.weights.folder / "tokenizer.json").unlink()
    with pytest.raises(NVFP4Error, match="has no tokenizer"):
        text_windows(model, path, 1000, 0, "--text")
