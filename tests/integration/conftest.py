import functools
import importlib.util
import socket

import pytest

from tests.integration.checkpoints import write_original, write_quantized
from tests.integration.processes import Runner, shim_environment


@pytest.fixture(scope="session", autouse=True)
def _needs_vllm():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; pip install '.[vllm]'")


@pytest.fixture(scope="session")
def environment(tmp_path_factory, pytestconfig):
    """The environment of a process that runs vLLM on the CPU."""
    bytecode = pytestconfig.rootpath / ".pytest_cache" / "bytecode"
    return shim_environment(tmp_path_factory.mktemp("vllm"), bytecode)


@pytest.fixture(scope="session")
def run(environment, tmp_path_factory):
    """`run(function, ...)` calls it in a new process that has vLLM, and gives an Outcome."""
    return Runner(environment, tmp_path_factory.mktemp("calls"))


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """`original(model_type)` is the folder of a tiny bfloat16 model. Do not change it."""
    return functools.cache(lambda name: write_original(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def quantized(original, tmp_path_factory):
    """`quantized(model_type)` is that model after `weight_tools quantize`. Do not change it."""
    return functools.cache(
        lambda name: write_quantized(original(name), tmp_path_factory.mktemp(name) / "nvfp4")
    )


@pytest.fixture
def port():
    """A free port on the loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
