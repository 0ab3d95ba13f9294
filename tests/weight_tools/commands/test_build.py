"""`weight_tools build`."""

import json
import os
import subprocess

import pytest
import torch

from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.mi300 import compiler
from nvfp4_linear.errors import CompileError
from nvfp4_linear.precision import with_search
from weight_tools.gpu import precompile


@pytest.fixture
def build(run):
    def build(*arguments):
        result = run("build", *arguments, "-o", "out", "--json")
        assert result.status == 0, result.stderr
        return json.loads(result.stdout)

    return build


@pytest.fixture
def no_compiler(monkeypatch, work):
    """Each kernel's code is its name."""

    def build_kernels(specs, advance):
        for spec in specs:
            (work / f"{spec.name}.hsaco").write_text(spec.name)
        return [work / f"{spec.name}.hsaco" for spec in specs]

    monkeypatch.setattr(precompile, "build_kernels", build_kernels)


@pytest.mark.parametrize(
    "requested, arch, backends",
    [
        ("sm_80", "sm_80", ["mma", "mma", "reference", "reference"]),
        ("sm_89", "sm_89", ["mma", "mma", "mma", "reference"]),
        ("sm_90", "sm_90a", ["hopper", "hopper", "hopper", "reference"]),
        ("sm_100a", "sm_100a", ["sm100", "mma", "mma", "sm100"]),
        ("sm_120", "sm_120a", ["sm120", "sm120", "sm120", "sm120"]),
        ("sm_121f", "sm_121a", ["sm120", "sm120", "sm120", "sm120"]),
        ("gfx942", "gfx942", ["mi300", "mi300", "mi300", "reference"]),
    ],
)
def test_the_first_choice_for_each_setting_is_built(
    build, no_compiler, work, requested, arch, backends
):
    report = build("--arch", requested)
    assert report["arch"] == arch
    assert report["backends"] == dict(zip(("auto", "a16", "fp8", "fp4"), backends, strict=True))
    expected = {
        spec.name
        for precision, name in report["backends"].items()
        for setting in (precision, with_search(precision))
        for dtype in (torch.bfloat16, torch.float16)
        for spec in BACKENDS[name].kernel_specs(arch, dtype, setting)
    }
    assert {path.read_text() for path in (work / "out").iterdir()} == expected
    assert len(report["files"]) == len(expected)


def test_a_change_of_target_is_said(run, no_compiler):
    assert "sm_120a, because sm_120 lacks" in run("build", "--arch", "sm_120", "-o", "out").stdout
    assert "because" not in run("build", "--arch", "sm_120a", "-o", "out").stdout


def test_plain_sm_120_gives_a_cubin_with_the_fp4_instruction(build, monkeypatch, work):
    knobs = pytest.importorskip("triton.knobs", reason="needs Triton's copy of cuobjdump")
    if not pytest.importorskip("tilelang.env").CUDA_HOME:
        pytest.skip("needs nvcc: pip install 'tilelang[nvcc]'")
    every = BACKENDS["sm120"].kernel_specs
    monkeypatch.setattr(BACKENDS["sm120"], "kernel_specs", lambda a, d, _: every(a, d, "fp4")[:1])
    [name] = build("--arch", "sm_120", "--dtype", "bfloat16")["files"]
    command = [knobs.nvidia.cuobjdump.path, "-sass", work / "out" / name]
    listing = subprocess.check_output(command, text=True)
    assert name.endswith(".cubin")
    assert "code for sm_120a" in listing
    assert "OMMA.SF" in listing


def test_gfx942_gives_code_objects(build, work):
    try:
        compiler.find_clang()
    except CompileError as error:
        if compiler.CLANG_VARIABLE not in os.environ:
            pytest.skip(str(error))
    files = build("--arch", "gfx942", "--dtype", "float16")["files"]
    assert "mi300_float16_fp8_128x128.hsaco" in files
    for name in files:
        code = (work / "out" / name).read_bytes()
        assert code.startswith(b"\x7fELF")
        assert b"amdgcn-amd-amdhsa--gfx942" in code


def test_without_clang_it_says_how_to_get_one(run, monkeypatch, work):
    monkeypatch.setenv("NVFP4_TL_CACHE_DIR", str(work / "cache"))
    monkeypatch.setenv(compiler.CLANG_VARIABLE, "no-clang")
    monkeypatch.setattr(compiler, "find_clang", compiler.find_clang.__wrapped__)
    result = run("build", "--arch", "gfx942", "-o", "out")
    assert result.status == 1
    assert "apt install clang-19 lld-19" in result.stderr


@pytest.mark.parametrize("arch", ["sm_75", "gfx90a", "h100", "", "../\x1b[2J"])
def test_a_chip_without_kernels_is_refused(refusal, arch):
    message = refusal("--arch", arch, "-o", "out", command="build")
    assert "No backend has kernels for" in message
    assert message.isprintable()
