"""Imports point one way: the tool and the integrations use the library, and never each other."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nvfp4_linear
from nvfp4_linear import errors

ROOT = Path(__file__).parents[1]
# What each package or subpackage may not import, even inside a function.
FORBIDDEN = {
    "nvfp4_linear": "nvfp4_tl weight_tools transformers vllm",
    "nvfp4_linear/backends": "nvfp4_linear.checkpoint nvfp4_linear.linear nvfp4_linear.model",
    "nvfp4_linear/checkpoint": "nvfp4_linear.backends nvfp4_linear.model",
    "nvfp4_linear/quantize": "nvfp4_linear.backends nvfp4_linear.model",
    "integration/nvfp4_tl": "weight_tools",
    "integration/nvfp4_tl/transformers": "nvfp4_tl.vllm vllm",
    "weight_tools": "nvfp4_tl",
}
TOOL = ["cli", "commands", "rewrite", "calibration", "gpu", "model", "storage"]  # top to bottom
FORBIDDEN |= {
    f"weight_tools/{folder}": " ".join(f"weight_tools.{above}" for above in TOOL[:at])
    for at, folder in enumerate(TOOL[1:], 1)
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_point_one_way(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    forbidden = tuple(f"{name}." for name in FORBIDDEN[folder].split())
    assert paths
    assert not [(p, name) for p in paths for name in imports(p) if f"{name}.".startswith(forbidden)]


def test_importing_the_library_imports_nothing_private_to_torch():
    program = (
        "import sys, nvfp4_linear\n"
        "[print(module.__file__) for name, module in sys.modules.items() if name[:6] == 'nvfp4_']"
    )
    paths = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert len(paths) > 10
    for path in map(Path, paths):
        assert not [name for name in imports(path) if re.match(r"torch\b.*\._", name)], path


def test_every_error_is_exported():
    kinds = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
    assert "KernelError" in kinds
    assert kinds.items() <= {n: getattr(nvfp4_linear, n) for n in nvfp4_linear.__all__}.items()
