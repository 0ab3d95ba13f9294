"""`weight_tools quantize` on sound models."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from huggingface_hub import snapshot_download

from nvfp4_linear.checkpoint.formats import FORMATS
from nvfp4_linear.quantize import METHODS
from nvfp4_linear.quantize import quantize as quantize_matrix
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight
from tests.nvfp4_linear.support import DTYPES, same_bits
from tests.weight_tools.support import (
    CONFIG,
    LINEARS,
    contents,
    llama_tensors,
    read_settings,
    read_tensors,
    write_model,
)
from weight_tools.commands.convert import Target
from weight_tools.commands.quantize import FormatName, Method

LAYERS = [f"model.layers.{block}.{name}" for block in range(2) for name in LINEARS]


def weight_error(original, output):
    """The weight error, measured from the files."""
    tensors, error, total = read_tensors(output), 0.0, 0.0
    for layer in [name.rpartition(".")[0] for name in tensors if name.endswith("weight_scale")]:
        matrix = original[f"{layer}.weight"].double()
        stored = (tensors[f"{layer}.{name}"] for name in STORED_NAMES)
        error += (
            NVFP4Weight.from_stored(*stored, matrix.shape[1]).dequantize() - matrix
        ).norm() ** 2
        total += matrix.norm() ** 2
    return float(error / total) ** 0.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linears_are_quantized_and_the_rest_is_copied(quantize, work, dtype, method):
    original = llama_tensors(dtype)
    write_model(work / "tiny", original)
    report = json.loads(quantize("tiny", "--method", method, "--json"))
    written, expected = read_tensors(work / "tiny-nvfp4"), dict(original)
    for layer in LAYERS:
        matrix = original[f"{layer}.weight"].to(report["device"])
        weight = quantize_matrix(matrix, method, written[f"{layer}.weight_scale_2"])
        expected |= {f"{layer}.{name}": tensor for name, tensor in weight.to_stored().items()}
    assert written.keys() == expected.keys()
    assert all(same_bits(written[name], expected[name]) for name in expected)


def test_the_config_gains_only_our_settings(quantize, source, work):
    quantize(source)
    assert json.loads((work / "tiny-nvfp4/config.json").read_text()) == CONFIG | {
        "quantization_config": {
            "quant_method": "nvfp4_tl",
            "format_version": 1,
            "ignore": ["lm_head"],
            "in_features": {f"model.layers.{block}.mlp.down_proj": 80 for block in range(2)},
        }
    }


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"model_type": "muse_spark"}, "does not accept nvfp4_tl"),
        ({"model_type": "unlimited-ocr", "sparse_attention_config": {"a": 1}}, "does not accept"),
        ({"model_type": "unlimited-ocr"}, None),
        ({"model_type": "cosmos3_edge"}, "subfolder named transformer"),
    ],
)
def test_it_first_warns_of_what_vllm_will_refuse(run, work, config, warning):
    result = run("quantize", write_model(work / "tiny", llama_tensors(), config))
    first_line = result.stderr.partition("\n")[0]
    assert result.status == 0 and (warning in first_line if warning else "vLLM" not in first_line)


@pytest.mark.parametrize("kind", ["falcon", "llama"])
@pytest.mark.parametrize("form", ["compressed-tensors", "modelopt"])
def test_it_warns_of_a_family_that_transformers_misreads(run, work, kind, form):
    folder = write_model(work / "tiny", llama_tensors(), {"model_type": kind})
    printed = run("quantize", folder, "--format", form, "--dry-run").stdout
    assert ("misreads" in printed) == (kind == "falcon" and form == "compressed-tensors")


def test_fused_layers_share_the_global_scale_of_their_largest_weight(quantize, work):
    tensors = llama_tensors(torch.float32)
    for name, scale in (("self_attn.k", 2), ("self_attn.o", 4), ("mlp.up", 8), ("mlp.down", 1)):
        tensors[f"model.layers.0.{name}_proj.weight"][0, 0] = -scale * 6 * 448
    quantize(write_model(work / "tiny", tensors, shards=3))
    written = read_tensors(work / "tiny-nvfp4")
    scales = [written[f"{layer}.weight_scale_2"].item() for layer in LAYERS]
    assert scales[:7] == [2, 2, 2, 4, 8, 8, 1]
    assert max(scales[7:]) < 1


def test_the_json_report_tells_the_truth(quantize, source, work):
    report = json.loads(quantize(source, "-o", "a/b", "--json"))
    report["layers"].sort()
    assert report == {
        "output": "./a/b",
        "dry_run": False,
        "resumed_steps": 0,
        "format": "nvfp4_tl",
        "layers": sorted(LAYERS),
        "method": "search",
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "quantized_layers": 14,
        "left_alone": {
            "embeddings": ["model.embed_tokens"],
            "output heads and routers": ["lm_head"],
        },
        "files_not_copied": [],
        "warnings": [],
        "bytes_before": (source / "model.safetensors").stat().st_size,
        "bytes_after": (work / "a/b/model.safetensors").stat().st_size,
        "weight_error": pytest.approx(weight_error(llama_tensors(), work / "a/b")),
        "calibration": None,
        "calibration_tokens": 0,
        "input_scales": 0,
        "smoothed_layers": 0,
        "kv_cache": None,
        "serve_command": "vllm serve ./a/b --quantization nvfp4_tl",
    }


def test_the_summary_ends_with_the_sizes_the_error_and_a_quoted_command(quantize, source, work):
    name = "my [bold]模型's :smile: $HOME"
    *_, size, error, _, command = quantize(source, "-o", name).splitlines()
    assert "kB -> " in size
    assert f"{weight_error(llama_tensors(), work / name):.4f}" in error
    assert shlex.split(command) == ["vllm", "serve", f"./{name}", "--quantization", "nvfp4_tl"]


@pytest.mark.parametrize("form", ["modelopt", "compressed-tensors"])
def test_an_export_also_says_how_to_serve_it_without_us(run, quantize, source, form):
    said = quantize(source, "-o", "a b", "--format", form)
    assert said.endswith("vLLM's own kernels:\n  vllm serve './a b'\n")
    assert "  vllm serve './a b' --quantization nvfp4_tl\n" in said
    for target, key in (form, "stock_serve_command"), ("bf16", "serve_command"):
        report = run("convert", "a b", "-o", target, "--format", target, "--json").stdout
        assert json.loads(report)[key] == f"vllm serve ./{target}"


def test_tensor_names_print_as_plain_text(quantize, work):
    tensors = llama_tensors() | {"[/red]\x1b[2J.weight": torch.ones(2, 2)}
    summary = quantize(write_model(work / "tiny", tensors))
    assert r"[/red]\x1b[2J" in summary
    assert "\x1b" not in summary


def test_the_source_is_untouched_and_nothing_else_is_left(quantize, source, work):
    before = contents(source)
    quantize(f"{source}/")
    assert contents(source) == before
    assert sorted(path.name for path in work.iterdir()) == ["tiny", "tiny-nvfp4"]


def test_shards_odd_paths_and_a_windows_config_give_the_same_bytes(quantize, source, work):
    other = write_model(work / "mój model [1]", llama_tensors(), shards=4)
    text = json.dumps(CONFIG, indent=1).replace("\n", "\r\n")
    (other / "config.json").write_bytes(text.encode("utf-8-sig"))
    quantize(source)
    quantize(other)
    assert contents(work / "mój model [1]-nvfp4") == contents(work / "tiny-nvfp4")


def test_a_model_of_zeros_has_no_error(quantize, work):
    write_model(work / "tiny", {name: t.zero_() for name, t in llama_tensors().items()})
    assert json.loads(quantize("tiny", "--json"))["weight_error"] == 0


def test_ignored_layers_are_copied_and_listed_by_exact_name(quantize, source, work):
    quantize(source, "--ignore", "layers.1.mlp", "--ignore", "re:.*0.*o_proj")
    ignored = [LAYERS[3], *LAYERS[11:]]
    assert sorted(read_settings(work / "tiny-nvfp4")["ignore"]) == sorted(["lm_head", *ignored])
    original, written = llama_tensors(), read_tensors(work / "tiny-nvfp4")
    assert all(same_bits(written[f"{name}.weight"], original[f"{name}.weight"]) for name in ignored)


def test_the_command_offers_every_method_and_format_of_the_library():
    assert list(Method) == [*METHODS, "gptq"]
    assert [*FormatName, "bf16"] == [*FORMATS, "bf16"] == list(Target)


@pytest.mark.parametrize("target", ["modelopt", "compressed-tensors"])
def test_another_format_is_written_as_convert_would_write_it(quantize, convert, source, target):
    quantize(source)
    quantize(source, "-o", "direct", "--format", target)
    assert contents(source.parent / "direct") == contents(convert("tiny-nvfp4", target))


def test_a_width_that_another_format_cannot_hold_is_refused_by_name(refusal, work):
    tensors = llama_tensors() | {f"{LAYERS[6]}.weight": torch.ones(64, 72)}
    message = refusal(write_model(work / "tiny", tensors), "--format", "modelopt")
    assert f"cannot hold {LAYERS[6]}: its 72 columns" in message


@pytest.mark.parametrize("target", FORMATS)
def test_a_dry_run_writes_nothing_and_foretells_the_report(quantize, source, work, target):
    before = contents(work)
    assert "2 x down_proj" in quantize(source, "--dry-run")
    foretold = json.loads(quantize(source, "--format", target, "--dry-run", "--json"))
    assert contents(work) == before
    report = json.loads(quantize(source, "--format", target, "--json"))
    assert foretold == report | {"dry_run": True, "weight_error": None}
    assert foretold["bytes_after"] == (work / "tiny-nvfp4/model.safetensors").stat().st_size


def peak_memory(work, blocks):
    """The most bytes that the command holds on a model with 4 MB of each kind in each block."""
    tensors = {f"layers.{at}.o_proj.weight": torch.ones(1024, 2048).half() for at in range(blocks)}
    tensors |= {f"layers.{at}.table": torch.ones(1024, 2048).half() for at in range(blocks)}
    model = write_model(work / f"blocks-{blocks}", tensors, {"model_type": "llama"})
    code = (
        "import atexit, weight_tools.cli;"
        "atexit.register(lambda: print(open('/proc/self/status').read()));"
        "weight_tools.cli.main()"
    )
    command = [sys.executable, "-c", code, "quantize", model, "-o", f"{model}-nvfp4"]
    status = subprocess.check_output(command, text=True)
    if "VmHWM:" not in status:
        pytest.skip("this kernel does not report peak memory")
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_with_ten_times_the_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Holding even the smallest part, the quantized layers, would take 54 x 1.2 MB more.
    assert peak_memory(tmp_path, 60) - peak_memory(tmp_path, 6) < 32e6


def test_smollm2_from_the_hub(quantize, work):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error!r}")
    report = json.loads(quantize(name, "--json"))
    output = work / "SmolLM2-135M-Instruct-nvfp4"
    assert report["quantized_layers"] == 210
    assert report["weight_error"] <= 0.082
    assert report["weight_error"] == pytest.approx(
        weight_error(read_tensors(work / folder), output)
    )
    assert read_settings(output)["ignore"] == ["lm_head"]
    assert "chat_template" in (output / "tokenizer_config.json").read_text()
