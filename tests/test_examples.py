"""The programs in examples/ and the Python in the README and docs/library.md run as they stand."""

import contextlib
import functools
import io
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

from nvfp4_linear import NVFP4Linear
from tests.integration.conftest import environment, run  # noqa: F401
from tests.integration.engine import SMALL
from tests.weight_tools.tiny import write_tiny
from weight_tools.cli import main

ROOT = Path(__file__).parents[1]
PROMPT = "lobsters live"


def printed_by(example, *arguments):
    command = [str(ROOT / "examples" / example), *map(str, arguments)]
    with mock.patch.object(sys, "argv", command), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(command[0], run_name="__main__")
    return out.getvalue()


def printed_with_a_small_engine(*command):
    import vllm

    torch.compiler.set_stance("force_eager")
    vllm.LLM = functools.partial(vllm.LLM, **SMALL | {"skip_tokenizer_init": False})
    return printed_by(*command)


def test_quantizing_a_module():
    printed = printed_by("quantize_a_module.py")
    assert "Size: 3.5 MB -> 1.0 MB" in printed
    assert 0 < float(printed.split()[-1]) < 0.15


@pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
def test_transformers_and_vllm_continue_a_prompt_alike(run, tmp_path):  # noqa: F811
    sizes = {"vocab_size": 32, "head_dim": 32, "max_position_embeddings": 64}
    original = write_tiny(tmp_path / "tiny", "qwen3", **sizes)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["quantize", str(original), "-o", str(tmp_path / "nvfp4")])
    arguments = tmp_path / "nvfp4", PROMPT

    expected = printed_by("generate_with_transformers.py", *arguments)
    assert expected.startswith(PROMPT)
    assert len(expected) > len(PROMPT) + 8
    printed = run(printed_with_a_small_engine, "generate_with_vllm.py", *arguments).value
    assert "".join(printed.split()).endswith("".join(expected.split()))  # they differ in spacing


@pytest.mark.skipif(find_spec("diffusers") is None, reason="needs diffusers")
def test_flux_with_a_lora_matches_its_dequantized_weights(monkeypatch):
    quick = functools.partial(torch.compile, backend="aot_eager")  # Inductor takes a minute
    monkeypatch.setattr(torch, "compile", quick)
    without, compiled = map(float, re.findall(r": (\S+)", printed_by("quantize_flux.py")))
    assert compiled < (2e-2 if torch.cuda.is_available() else 1e-5) < without


def names_after_running(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        exec(code, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_a_pages_python(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert isinstance(names_after_running(page)["model"][0], NVFP4Linear)
