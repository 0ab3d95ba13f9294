"""Finding clang, and what is said when it or TileLang fails."""

import json
import subprocess
import sys

import pytest

from nvfp4_linear.backends.kernel_cache import CACHE_VARIABLE
from nvfp4_linear.backends.mi300 import compiler
from nvfp4_linear.backends.mi300.tiling import TILINGS
from nvfp4_linear.errors import CompileError

WORKS = 'for last; do :; done; echo code > "$last"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a script on an otherwise empty PATH."""
    monkeypatch.delenv(compiler.CLANG_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))

    def install(name, script):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    return install


find_clang = compiler.find_clang.__wrapped__


def test_a_clang_that_is_too_old_is_passed_over(install):
    old = install("clang++", "exit 1")
    with pytest.raises(CompileError, match=f"but {old.replace('+', '.')} cannot. Install ROCm"):
        find_clang()
    assert install("clang++-19", WORKS) == find_clang()
    assert install("rocm/llvm/bin/clang++", WORKS) == find_clang()


def test_gfx950_needs_a_newer_clang(install):
    install("clang++", f'case "$*" in *gfx950*) exit 1;; esac; {WORKS}')
    with pytest.raises(CompileError, match=r"clang 20 or later.* gfx950.*clang-20 lld-20"):
        find_clang("gfx950")


def test_a_named_clang_is_the_only_one_tried(install, monkeypatch):
    install("clang++", WORKS)
    monkeypatch.setenv(compiler.CLANG_VARIABLE, "/no/clang++")
    with pytest.raises(CompileError, match=r"but /no/clang\+\+ was not found"):
        find_clang()


def test_a_failed_compile_gives_clangs_error(install):
    clang = install("clang++", "echo 'a.hip:1: error: no such chip' >&2; echo 1 more >&2; exit 1")
    with pytest.raises(CompileError, match=r"The cause: a\.hip:1: error: no such chip$"):
        compiler.compile_source(clang, "", "gfx942")


def test_a_lowering_that_fails_is_tried_once(install, monkeypatch, tmp_path):
    python = install("python", f"echo run >> {tmp_path}/runs; echo 'ImportError: z3' >&2; exit 1")
    monkeypatch.setattr(compiler.sys, "executable", python)
    for _ in range(2):
        with pytest.raises(CompileError, match=r"could not lower .* ImportError: z3"):
            compiler.hip_sources("no dtype that another test uses")
    assert (tmp_path / "runs").read_text() == "run\n"


def test_the_process_that_builds_never_imports_tilelang(install, monkeypatch, tmp_path):
    install("clang++", WORKS)
    sources = json.dumps(dict.fromkeys(map(str, TILINGS["a16"]), ""))
    lowering = install("python", f"for last; do :; done; echo '{sources}' > \"$last\"")
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    code = (
        "import sys, torch; from nvfp4_linear.backends import kernel_cache, mi300\n"
        f"sys.executable = {lowering!r}\n"
        "specs = mi300.MI300Backend().kernel_specs('gfx942', torch.half, 'a16')\n"
        "kernel_cache.build_kernels(specs)\n"
        "print([name for name in sys.modules if name.startswith(('tilelang', 'tvm'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    assert len(list(tmp_path.rglob("*.hsaco"))) == 4
