"""What has been released keeps working: names, arguments, command lines and checkpoints.

Add to these lists at each release, and never take from them.
"""

import hashlib
import inspect
import operator
import shlex
import shutil

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file

import nvfp4_linear
from tests.nvfp4_linear.support import DATA, same_bits
from weight_tools.cli import app, main

SETTINGS = "backend='auto', activations='auto'"
SIGNATURES = {
    "Activation": "kind='silu', gated=True, gate_limit=inf, up_limit=inf, alpha=1.0, offset=0.0",
    "Activation.apply": "self, hidden",
    "NVFP4Experts": "num_experts, hidden_size, intermediate_size, bias=False, device=None, "
    f"dtype=None, *, activation=SWIGLU, names=None, {SETTINGS}",
    "NVFP4Experts.from_floats": "up, down, up_bias=None, down_bias=None, method='search', *, "
    f"activation=SWIGLU, {SETTINGS}",
    "NVFP4Experts.forward": "self, x, ids, weights",
    "NVFP4Experts.dequantize": "self",
    "NVFP4Experts.extra_repr": "self",
    "NVFP4Linear": f"in_features, out_features, bias=True, device=None, dtype=None, *, {SETTINGS}",
    "NVFP4Linear.from_linear": f"linear, method='search', *, {SETTINGS}",
    "NVFP4Linear.from_packed": "weight, weight_scale, weight_scale_2, bias=None, in_features=None, "
    f"*, {SETTINGS}",
    "NVFP4Linear.from_weight": f"weight, bias=None, *, dtype=None, {SETTINGS}",
    "NVFP4Linear.forward": "self, input",
    "NVFP4Linear.dequantize": "self",
    "NVFP4Linear.extra_repr": "self",
    "quantize_model": f"model, ignore=(), *, method='search', {SETTINGS}",
}
FORMATS = "nvfp4_tl", "modelopt", "compressed-tensors"
COMMAND_LINES = [
    "quantize M",
    "quantize M -o OUT --ignore a --ignore b --keep-sensitive 5% --overwrite --dry-run --json",
    f"quantize M --output OUT --calibration {shlex.quote(__file__)} --calibration-tokens 16",
    *(f"quantize M --method {method} --seed 1" for method in ("search", "rtn", "gptq")),
    *(f"quantize M --format {name}" for name in FORMATS),
    *(f"convert M -o OUT --format {name}" for name in FORMATS),
    "convert M --output OUT --format bf16 --overwrite --dry-run --json",
    "inspect M",
    "inspect M --original O --plot a.png --json",
    "verify M",
    "verify M --json",
    "eval O M",
    "eval O M --text T --tokens 16 --activations a16 --activations fp8 --activations fp4 --json",
    "bench",
    "bench M --shapes 64x64 --tokens 1,2 --backend hopper --activations fp8 --plot a.png --json",
    "doctor",
    "doctor --dtype float16 --timeout 1 --json",
    "build --arch sm_90a -o OUT",
    "build --arch gfx942 --output OUT --dtype bfloat16 --json",
]
RELEASED = DATA / "released"
SHA256 = {
    "dense": "28d228a902518c26c9896c14bc5b326ce4b05bae4282cf5b672b4b25885b6b17",
    "moe": "438e8b96f86014f353bce9a63e6c4c0995e3f40e07931ae439dbbb45f7e30cde",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_means_what_it_did(name):
    """New parameters must be optional, and come after the positional ones."""
    constants = {"inf": torch.inf, "SWIGLU": nvfp4_linear.Activation("silu", gated=True)}
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None", constants)).parameters
    today = inspect.signature(operator.attrgetter(name)(nvfp4_linear)).parameters
    for at, old in enumerate(released.values()):
        new = today[old.name]
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD)
        assert old.default in (new.default, old.empty)
        assert old.kind == old.KEYWORD_ONLY or list(today).index(old.name) == at
    assert all(new.default is not new.empty for new in today.values() if new.name not in released)


def test_the_other_released_names_are_there():
    assert {name.partition(".")[0] for name in SIGNATURES} < set(nvfp4_linear.__all__)
    assert issubclass(nvfp4_linear.NVFP4Error, ValueError)
    for name in "kind", "gated", "gate_limit", "up_limit", "alpha", "offset", "fields", "parts":
        assert hasattr(nvfp4_linear.Activation(), name)


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line.split()[0])
def test_a_released_command_line_parses(line):
    name, *arguments = shlex.split(line)
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert "--help" in context.get_help()


@pytest.mark.parametrize("model", SHA256)
class TestAReleasedCheckpoint:
    def test_has_not_been_regenerated(self, model):
        stored = (RELEASED / model / "model.safetensors").read_bytes()
        assert hashlib.sha256(stored).hexdigest() == SHA256[model]

    def test_gives_the_same_logits_in_transformers(self, model):
        transformers = pytest.importorskip("transformers")
        import nvfp4_tl.transformers  # noqa: F401

        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            RELEASED / model, dtype=torch.float32
        )
        expected = load_file(RELEASED / "logits.safetensors")[model]
        torch.testing.assert_close(loaded(torch.arange(24)[None]).logits, expected)

    def test_migrates_if_it_carries_its_sources_stray_tensors(self, model, tmp_path, capsys):
        """The first release copied them, or quantized those that were named like a linear."""
        old = shutil.copytree(RELEASED / model, tmp_path / "old")
        sound = load_file(RELEASED / model / "model.safetensors")
        strays = {n.replace("o_proj", "fc1"): x.clone() for n, x in sound.items() if "o_proj" in n}
        strays["model.layers.0.input_layernorm.bias"] = torch.zeros(8)
        save_file(sound | strays, old / "model.safetensors")
        command = ["convert", str(old), "--format", "nvfp4_tl", "-o", str(tmp_path / "new")]
        with pytest.raises(SystemExit, match=r"^1$"):
            main(command)
        assert "--drop-strays" in capsys.readouterr().err
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*command, "--drop-strays"])
        new = load_file(tmp_path / "new" / "model.safetensors")
        assert sound.keys() == new.keys()
        assert all(same_bits(sound[name], new[name]) for name in sound)

    def test_is_sound_and_is_read_whole_by_the_tool(self, model, tmp_path):
        for command in ["verify"], ["convert", "--format", "nvfp4_tl", "-o", str(tmp_path / "new")]:
            with pytest.raises(SystemExit, match=r"^0$"):
                main([*command, str(RELEASED / model)])
        old = load_file(RELEASED / model / "model.safetensors")
        new = load_file(tmp_path / "new" / "model.safetensors")
        assert old.keys() == new.keys()
        assert all(same_bits(old[name], new[name]) for name in old)
