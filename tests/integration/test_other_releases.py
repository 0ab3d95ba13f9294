"""What the plugin takes from vLLM, and that it harms nobody in a release that lacks some of it."""

import contextlib
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from nvfp4_tl import vllm_internals
from nvfp4_tl.vllm_internals import ANY_RELEASE_VARIABLE, MODULE_OF, OVERRIDDEN, RELEASE
from tests.integration import engine
from tests.integration.engine import FLAG
from tests.integration.test_registration import chosen_method
from tests.nvfp4_linear.checkpoint.samples import OTHER_TOOLS
from tests.test_imports import ROOT, imports

WORKS_WITH = f"nvfp4_tl works with vLLM {RELEASE}.x, and this is vLLM"
OTHER_VLLM = "NVFP4_TL_TEST_OTHER_VLLM"


def test_every_name_that_is_used_is_listed_and_no_other():
    names = {n for path in (ROOT / "integration/nvfp4_tl").rglob("*.py") for n in imports(path)}
    assert not [name for name in names if name.partition(".")[0] == "vllm"]
    taken = {n.rpartition(".")[2] for n in names if n.startswith(vllm_internals.__name__)}
    assert taken - set(vars(vllm_internals)) == set(MODULE_OF) - {"register_quantization_config"}


def test_the_release_is_the_one_that_pip_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    major, minor = map(int, RELEASE.split("."))
    assert project["optional-dependencies"]["vllm"] == [f"vllm>={RELEASE},<{major}.{minor + 1}"]


def overrides():
    """Asks for every listed name, and gives the members of each that our classes override."""
    import nvfp4_tl.vllm

    listed = {name: getattr(vllm_internals, name) for name in MODULE_OF}
    modules = pkgutil.walk_packages(nvfp4_tl.vllm.__path__, "nvfp4_tl.vllm.")
    values = [v for m in modules for v in vars(importlib.import_module(m.name)).values()]
    ours = [v for v in values if isinstance(v, type) and v.__module__.startswith("nvfp4_tl")]
    return {
        (name, member)
        for kind in ours
        for name, base in listed.items()
        if any(
            base is each for parent in kind.__mro__ if parent in ours for each in parent.__bases__
        )
        for member in vars(kind)
        if hasattr(base, member) and not member.startswith(("__", "_abc"))
    }


def test_the_installed_vllm_has_all_that_is_listed_and_every_override_is(run):
    listed = {(name, member) for name, members in OVERRIDDEN.items() for member in members.split()}
    replaced = {("BaseModelLoader", "create_model"), ("ShardedStateLoader", "save_model")}
    assert run(overrides).value == listed - replaced


def register_afresh():
    for name in [name for name in sys.modules if name.partition(".")[0] == "nvfp4_tl"]:
        del sys.modules[name]
    importlib.import_module("nvfp4_tl").register()


@contextlib.contextmanager
def without(owner, name):
    with mock.patch.dict(vars(owner)):
        del vars(owner)[name]
        vars(owner).pop("__getattr__", None)  # which might import it again
        yield


def with_each_name_moved():
    """For each name, what asking for it says."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    messages = {}
    for name, module in MODULE_OF.items():
        with without(importlib.import_module(module), name):
            register_afresh()
            with pytest.raises(ImportError) as refusal:
                getattr(sys.modules[vllm_internals.__name__], name)
        messages[name] = str(refusal.value)
        method = get_quantization_config("nvfp4_tl")
        assert method.override_quantization_method({"quant_method": "awq"}, None) is None
    return messages


def test_no_name_that_moves_stops_a_process_that_does_not_need_it(run):
    for name, message in run(with_each_name_moved).value.items():
        assert message.startswith(WORKS_WITH)
        assert f"{MODULE_OF[name]}.{name} cannot be imported" in message


def after(change, function, *arguments, **options):
    import vllm
    from vllm.model_executor.layers.quantization import QuantizationConfig

    if change == "member":
        del QuantizationConfig.apply_vllm_mapper
    elif change == "dependency":
        sys.modules["nvfp4_linear.ops"] = None
    else:
        vllm.__version__ = "0.350.1"
        os.environ[ANY_RELEASE_VARIABLE] = str(int(change == "release, tried anyway"))
    register_afresh()
    return function(*arguments, **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("member", "QuantizationConfig has no apply_vllm_mapper"),
        ("dependency", "nvfp4_linear.ops"),
        ("release", "this is vLLM 0.350.1"),
    ],
)
def test_only_asking_for_our_method_fails(run, change, cause):
    theirs = OTHER_TOOLS / "ct_w4a16"
    assert run(after, change, chosen_method, theirs).value == "compressed-tensors"
    refusal = run(after, change, chosen_method, theirs, **FLAG).refusal
    assert WORKS_WITH in refusal
    assert cause in refusal


def test_so_it_does_to_quantize_at_load_and_for_our_own_format(run, original, quantized):
    assert WORKS_WITH in run(after, "release", engine.load, original("qwen3"), **FLAG).refusal
    assert WORKS_WITH in run(after, "release", chosen_method, quantized("qwen3")).refusal


def test_another_release_may_be_tried_on_request(run):
    theirs = OTHER_TOOLS / "ct_w4a16"
    assert run(after, "release, tried anyway", chosen_method, theirs, **FLAG).value == "nvfp4_tl"


_ASK = """
import json, sys, vllm
from vllm.engine.arg_utils import EngineArgs

def ask(**options):
    try:
        arguments = EngineArgs(sys.argv[1], skip_tokenizer_init=True, **options)  # loads plugins
        return arguments.create_model_config().quantization
    except ValueError as error:
        return str(error)

print(json.dumps([vllm.__version__, ask(), ask(quantization="nvfp4_tl")]))
"""


@pytest.mark.skipif(
    OTHER_VLLM not in os.environ, reason=f"set {OTHER_VLLM} to a folder with another vLLM's wheel"
)
def test_in_a_real_other_release(environment):
    """`uv pip install --no-deps --target FOLDER vllm==0.34.0` makes such a folder."""
    paths = os.pathsep.join([str(Path(os.environ[OTHER_VLLM])), environment["PYTHONPATH"]])
    command = [sys.executable, "-c", _ASK, OTHER_TOOLS / "ct_w4a16"]
    environment = environment | {"PYTHONPATH": paths, "VLLM_PLUGINS": "nvfp4_tl"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    version, without_flag, with_flag = json.loads(result.stdout.splitlines()[-1])
    assert without_flag == "compressed-tensors"
    assert f"{WORKS_WITH} {version}." in with_flag
