"""The kernel cache, with a stand-in for the compiler."""

import multiprocessing
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import nvfp4_linear
from nvfp4_linear.backends import kernel_cache
from nvfp4_linear.backends.kernel_cache import KernelSpec, build_kernels, compile_jobs
from nvfp4_linear.errors import CompileError, KernelError


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv(kernel_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/kernel.py").write_text("first")
    (tmp_path / "code/kernel.cuh").write_text("first")
    return tmp_path


def build(sources: Path, names=("a",)) -> list[Path]:
    """Each compile is slow enough to be caught half done, and leaves a line in compiles.log."""

    def export(path):
        with (sources / "compiles.log").open("a") as log, Path(path).open("w") as library:
            print(Path(path).stem, file=log)
            print("half", end="", file=library, flush=True)
            time.sleep(0.05)
            print(" and half", end="", file=library)

    kernel = SimpleNamespace(export_library=export, get_kernel_source=lambda: "source")
    specs = [KernelSpec(name, sources / "code", lambda: kernel) for name in names]
    libraries = build_kernels(specs)
    assert all(library.read_text() == "half and half" for library in libraries)
    return libraries


def compiles(sources: Path) -> list[str]:
    return sorted((sources / "compiles.log").read_text().split())


def test_a_kernel_is_compiled_once(sources):
    assert build(sources) == build(sources)
    assert compiles(sources) == ["a"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_start_on_an_empty_cache(sources):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=build, args=(sources, "abc")) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert compiles(sources) == ["a", "b", "c"]


@pytest.mark.parametrize("suffix", [".so", ".cu", ".sha256"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"half")])
def test_a_damaged_entry_is_rebuilt(sources, suffix, damage):
    damage(build(sources)[0].with_suffix(suffix))
    build(sources)
    assert compiles(sources) == ["a", "a"]


def test_a_change_of_source_or_of_tilelang_invalidates(sources, monkeypatch):
    build(sources)
    for name in ("kernel.py", "kernel.cuh"):
        (sources / "code" / name).write_text("second")
        build(sources)
    monkeypatch.setattr(kernel_cache.metadata, "version", lambda _: "9.9")
    build(sources)
    assert compiles(sources) == ["a"] * 4


@pytest.mark.parametrize("backend", ["backends/mi300", "backends"])
def test_any_file_of_the_library_invalidates_but_bytecode_and_its_place_do_not(
    tmp_path, monkeypatch, backend
):
    installed = Path(nvfp4_linear.__file__).parent
    seen = [kernel_cache._cache_folder(installed / backend)]
    library = shutil.copytree(installed, tmp_path / "nvfp4_linear")
    monkeypatch.setattr(kernel_cache, "_LIBRARY", library)
    (library / "__pycache__").mkdir(exist_ok=True)
    (library / "__pycache__/new.pyc").write_text("new")
    assert kernel_cache._cache_folder(library / backend) == seen[0]
    for name in "fp8.py", "format.py", "moe/activation.py", "backends/cuda/common.cuh", "new.h":
        with (library / name).open("a") as file:
            file.write("\n")
        seen.append(kernel_cache._cache_folder(library / backend))
    assert len(set(seen)) == len(seen)


def test_what_a_process_builds_after_an_upgrade_serves_neither_release(sources, monkeypatch):
    def restart():
        monkeypatch.setattr(kernel_cache, "_AS_IMPORTED", kernel_cache._digest(sources / "code"))

    monkeypatch.setattr(kernel_cache, "_LIBRARY", sources / "code")
    restart()
    old = build(sources)
    (sources / "code/kernel.py").write_text("second")
    mixed = build(sources)
    restart()
    assert len({*old, *mixed, *build(sources)}) == 3


def test_a_failed_compile_names_the_kernel_and_leaves_no_entry(sources):
    def fail():
        raise FileNotFoundError("nvcc")

    with pytest.raises(CompileError, match=r"compile the kernel a\. It needs g\+\+ and nvcc"):
        build_kernels([KernelSpec("a", sources / "code", fail)])
    assert not list(sources.rglob("*.so"))


def test_a_failed_compile_gives_the_compilers_line_and_not_the_source(sources):
    def fail():
        raise RuntimeError("int x;\nCompilation error:\nk.cu(3): error: no x\n1 error detected")

    with pytest.raises(CompileError, match=r"The cause: k\.cu\(3\): error: no x$"):
        build_kernels([KernelSpec("a", sources / "code", fail)])


def test_a_library_that_does_not_load_is_a_kernel_error(sources):
    build(sources)
    with pytest.raises(KernelError, match="could not load"):
        kernel_cache.load_kernels([KernelSpec("a", sources / "code", None)])


def test_a_cache_that_cannot_be_written_names_the_remedy(sources):
    (sources / "cache").write_text("a file")
    with pytest.raises(CompileError, match="Set NVFP4_TL_CACHE_DIR"):
        build(sources)


@pytest.mark.parametrize("free_gib, jobs", [(0.2, 1), (3.5, 3), (500, 16)])
def test_jobs_are_capped_by_free_memory(monkeypatch, free_gib, jobs):
    monkeypatch.setattr(kernel_cache.os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(kernel_cache, "_free_memory", lambda: int(free_gib * 2**30))
    assert compile_jobs() == jobs


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 400\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert kernel_cache._free_memory(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert kernel_cache._free_memory(tmp_path) > 1000
