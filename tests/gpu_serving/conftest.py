import importlib.util
import subprocess
import sys

import pytest

from tests.gpu_serving.server import MODEL


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    """Holds the servers' logs, and the compile cache that they share."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="session")
def quantized(work):
    subprocess.run([sys.executable, "-m", "weight_tools", "quantize", MODEL], cwd=work, check=True)
    return work / "SmolLM2-135M-Instruct-nvfp4"
