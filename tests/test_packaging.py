"""What a user gets from `pip install`: every source file, the command and the plugin."""

import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "nvfp4_linear", ROOT / "weight_tools", ROOT / "integration" / "nvfp4_tl"]


def sources(package):
    files = [
        path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ]
    return {path.relative_to(package) for path in files}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The contents of a wheel, built from the source distribution of a copy of this tree."""
    pytest.importorskip("build.__main__", reason="needs build")
    work = tmp_path_factory.mktemp("packaging")
    litter = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "*-nvfp4")
    shutil.copytree(ROOT, work / "tree", ignore=litter)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", work, work / "tree"]
    subprocess.run(build, cwd=work, check=True)
    shutil.unpack_archive(next(work.glob("*.whl")), work / "site", "zip")
    return work / "site"


def test_the_wheel_holds_our_packages_and_nothing_else(site):
    tops = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert tops == {package.name for package in PACKAGES}
    for package in PACKAGES:
        assert sources(site / package.name) == sources(package)
    assert list(site.rglob("*.cuh"))


def test_the_entry_points_exist(site):
    [distribution] = distributions(path=[str(site)])
    entries = {(entry.group, entry.name): entry.load() for entry in distribution.entry_points}
    assert set(entries) == {
        ("console_scripts", "weight_tools"),
        ("vllm.general_plugins", "nvfp4_tl"),
    }
    assert all(map(callable, entries.values()))
