import platform
import shutil

import pytest

from nvfp4_linear.backends import choice
from nvfp4_linear.backends.mi300 import launch
from tests.nvfp4_linear.backends.mi300.simulator import Simulator


@pytest.fixture(scope="session")
def _simulator(tmp_path_factory):
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("the gfx942 simulator needs g++ 12 or later on x86-64")
    yield Simulator(tmp_path_factory.mktemp("gfx942"))
    launch.kernels_for.cache_clear()


@pytest.fixture
def simulator(_simulator, monkeypatch):
    """The CPU is an MI300, for as long as the test lasts."""
    _simulator.install(monkeypatch)
    monkeypatch.setattr(choice, "architecture", lambda device: "gfx942")
    return _simulator
