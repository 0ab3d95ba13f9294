"""The check of TileLang, on small packages that take its place."""

import shlex

import pytest

from weight_tools.gpu.installation import check_tilelang


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(version="0.1.12", code=""):
        files = {
            f"tilelang-{version}.dist-info/METADATA": f"Name: tilelang\nVersion: {version}\n",
            "tilelang/__init__.py": code,
            "tilelang/env.py": "CUDA_HOME = '/cuda'",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_the_rocm_pin_is_too_old_only_for_nvidia(install):
    install("0.1.10+rocm")
    assert check_tilelang(for_nvidia=False, seconds=60) == ("/cuda", None)
    _, problem = check_tilelang(for_nvidia=True, seconds=60)
    assert problem.cause == "0.1.10+rocm is older than 0.1.12."
    assert "pip install -U tilelang" in problem.remedy


def test_an_import_that_hangs_on_a_stale_cache_names_the_cache(install, tmp_path, monkeypatch):
    cache = tmp_path / "it's $(a) cache"
    (cache / "lock").mkdir(parents=True)
    monkeypatch.setenv("TVM_FFI_CACHE_DIR", str(cache))
    install(
        code="import os, time\nwhile os.listdir(os.environ['TVM_FFI_CACHE_DIR']): time.sleep(1)"
    )
    _, problem = check_tilelang(for_nvidia=True, seconds=2)
    assert "did not finish in 2 s" in problem.cause
    assert shlex.split(problem.remedy.split("`")[1]) == ["rm", "-r", "--", str(cache)]
    assert (cache / "lock").exists()


def test_an_import_that_always_fails_does_not_blame_the_cache(install, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FFI_CACHE_DIR", str(tmp_path))
    install(code="raise OSError('libz3.so: cannot open shared object file')")
    _, problem = check_tilelang(for_nvidia=True, seconds=60)
    assert "libz3.so" in problem.cause
    assert "--force-reinstall" in problem.remedy
