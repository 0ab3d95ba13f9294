"""`weight_tools quantize --activations fp4` and `--kv-cache fp8`."""

import json

import pytest
import torch
import transformers

from nvfp4_linear.calibration.block import BlockQuantizer
from nvfp4_linear.quantize import quantize as quantize_matrix
from tests.nvfp4_linear.checkpoint.layouts import encode
from tests.weight_tools.support import contents, read_settings, read_tensors, write_model
from tests.weight_tools.tiny import reference_logits, write_prose, write_tiny
from weight_tools.calibration.calibrator import Calibrator
from weight_tools.calibration.kl import evaluate_checkpoint, round_static
from weight_tools.gpu.device import best_device
from weight_tools.model.checkpoint import Checkpoint
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.storage.reader import Reader
from weight_tools.storage.source import Source

TEXT = "--calibration", "text.txt", "--calibration-tokens", 256
FP4, KV = ("--activations", "fp4"), ("--kv-cache", "fp8")
BLOCK = "model.layers.1"


@pytest.fixture(autouse=True)
def _text(work):
    write_prose(work / "text.txt", seed=0)


def rewritten(folder, change, to):
    config = json.loads((folder / "config.json").read_text())
    return write_model(
        to, {n: change(n, x).clone() for n, x in read_tensors(folder).items()}, config
    )


def smoothed(folder, to):
    """A float model with the smoothing in it, the smoothing, and the calibration text."""
    reader = Reader(folder)
    original = Original.from_stored(OriginalConfig(folder), reader.specs)
    # On the command's device: a GPU draws other tokens from the seed, and so smooths differently.
    calibrator = Calibrator(original, reader, best_device(), folder.parent / "text.txt", 256, 0)
    calibrator.scales([name.removesuffix(".weight") for name in original.views], [])

    def change(name, values):
        is_conv1d = name in original.views and original.views[name].transposed
        return (
            original.read(reader, name).T.contiguous()
            if is_conv1d
            else original.smoothing.apply(name, values)
        )

    return rewritten(folder, change, to), original.smoothing, calibrator.windows


def test_static_rounding_is_plain_nvfp4_under_the_given_scale():
    x = torch.randn(8, 40, generator=torch.Generator().manual_seed(0))
    x[0], x[1], x[2] = 0, x[1] * 1e4, x[2] * 1e-9  # the second saturates
    expected = quantize_matrix(x, "rtn", torch.tensor(2.0**-9)).dequantize()
    assert round_static(x, 2.0**-9).equal(expected)


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 7),
        ("gemma3_text", {}, 7),  # its norms multiply by 1 + weight
        ("gpt2", {}, 2),  # LayerNorm has a bias, and GELU lets no factor through
        ("mixtral", {}, 4),  # the router reads the second norm too
        ("olmo", {"clip_qkv": 100.0}, 1),  # other text may reach V's clamp; no norm has weights
        ("olmo2", {}, 2),  # no norm comes before a linear
    ],
)
def test_smoothing_keeps_the_models_function(work, family, changes, layers):
    folder = write_tiny(work / "tiny", family, **changes)
    result, smoothing, tokens = smoothed(folder, work / "smooth")
    assert len(smoothing.columns) == 2 * layers
    expected = reference_logits(folder, tokens)
    torch.testing.assert_close(reference_logits(result, tokens), expected, atol=1e-4, rtol=0)


def test_smoothing_keeps_the_values_that_blocks_share(work, monkeypatch):
    modeling = pytest.importorskip("transformers.models.kolibri1_1.modeling_kolibri1_1")
    monkeypatch.setattr(modeling, "nvfp4_fake_quantize", lambda x: x)  # so V can fold
    sharing = {"layer_types": ["indexed_attention"] * 2, "kv_source_layers": [0, 0]}
    sizes = {"head_dim": 16, "index_num_heads": 1, "num_experts": 2, "num_experts_per_tok": 1}
    folder = write_tiny(work / "tiny", "kolibri1_1", **sharing, **sizes, pad_token_id=1)
    result, smoothing, tokens = smoothed(folder, work / "smooth")
    assert "model.layers.0.self_attn.v_proj.weight" in smoothing.columns
    expected = reference_logits(folder, tokens)
    torch.testing.assert_close(reference_logits(result, tokens), expected, atol=1e-4, rtol=0)


def test_smoothing_does_not_raise_an_inputs_peak(quantize, work):
    def with_a_sink(name, values):
        if "embed_tokens" in name:  # only the opening token has channel 0, and has nothing else
            values[:, 0] *= 1e-3
            values[0] = torch.eye(64)[0]
        return values

    rewritten(write_tiny(work / "tiny"), with_a_sink, work / "tiny")
    quantize("tiny", "-o", "out", *FP4, *TEXT)
    scale = read_tensors(work / "out")["model.layers.0.self_attn.q_proj.input_scale"]
    assert float(scale) * 6 * 448 <= 64**0.5  # what RMSNorm makes of that token


@pytest.mark.parametrize("form", ["nvfp4_tl", "modelopt", "compressed-tensors"])
def test_the_scales_are_those_of_what_the_model_computes(quantize, faults, work, form):
    folder = write_tiny(work / "tiny", "qwen3", head_dim=16)
    quantize("tiny", "-o", "out", *FP4, *KV, *TEXT, "--format", form, "--include", "lm_head")
    assert not faults("out")
    checkpoint = Checkpoint.open(Source.find("out"))
    assert checkpoint.index.description.kv_cache == "FP8"
    assert {str(layer.scheme) for layer in checkpoint.layers.values()} == {"NVFP4 W4A4"}

    floats, smoothing, tokens = smoothed(folder, work / "smooth")
    model, largest = transformers.AutoModelForCausalLM.from_pretrained(floats), {}
    for layer in checkpoint.layers:
        model.get_submodule(layer).register_forward_pre_hook(
            lambda _, x, layer=layer: largest.update({layer: x[0].abs().max()})
        )
    with torch.no_grad():
        cache = model(tokens, use_cache=True).past_key_values.layers[1]
    for layer in checkpoint.layers:
        torch.testing.assert_close(checkpoint.input_scale(layer) * 6 * 448, largest[layer])
    for kind, entries in ("k", cache.keys), ("v", cache.values):
        name = checkpoint.index.attention_scales[f"{BLOCK}.self_attn.{kind}_proj.{kind}_scale"]
        scale = checkpoint.reader.read(name).reshape(())
        torch.testing.assert_close(scale * 448, entries.abs().max())
    assert all(checkpoint.reader.read(n).equal(x) for n, x in smoothing.vectors.items())


def test_a_kv_cache_alone_changes_no_weight_and_a_dry_run_foretells_it(quantize, work):
    write_tiny(work / "tiny")
    quantize("tiny", "-o", "plain")
    plan = json.loads(quantize("tiny", "-o", "kv", *KV, "--dry-run", "--json"))
    report = json.loads(quantize("tiny", "-o", "kv", *KV, "--calibration-tokens", 32, "--json"))
    assert plan["bytes_after"] == report["bytes_after"]
    plain, kv = read_tensors(work / "plain"), read_tensors(work / "kv")
    assert all(kv[name].equal(values) for name, values in plain.items())
    assert len(kv) == len(plain) + 4


def with_tensors(folder, tensors):
    config = json.loads((folder / "config.json").read_text())
    write_model(folder, read_tensors(folder) | tensors, config)


@pytest.mark.parametrize("leaf", ["k_scale", "v_scale", "kv_scale"])
def test_smoothing_renews_a_sources_kv_scales(quantize, work, leaf):
    folder = write_tiny(work / "tiny")
    quantize("tiny", "-o", "fresh", *FP4, *KV, *TEXT)
    with_tensors(folder, {f"model.layers.{n}.self_attn.{leaf}": torch.ones(()) for n in (0, 1)})
    quantize("tiny", "-o", "renewed", *FP4, *TEXT)
    assert contents(work / "renewed") == contents(work / "fresh")


def test_a_float_models_kv_scales_are_kept(quantize, work):
    with_tensors(write_tiny(work / "tiny"), {f"{BLOCK}.self_attn.kv_scale": torch.tensor(0.25)})
    assert "Warning" not in quantize("tiny", "-o", "out")
    assert read_settings(work / "out")["kv_cache_scheme"]
    assert read_tensors(work / "out")[f"{BLOCK}.self_attn.v_proj.v_scale"] == 0.25


def test_a_draft_heads_attention_gets_no_scales_and_a_warning(quantize, work):
    tensors = read_tensors(folder := write_tiny(work / "tiny"))
    with_tensors(folder, {n.replace(BLOCK, "mtp.layers.0"): x.clone() for n, x in tensors.items()})
    assert "mtp.layers.0.self_attn, so those have no KV scales" in quantize("tiny", *KV, *TEXT)


def test_kv_scales_that_vllm_cannot_load_are_warned_of(quantize, work):
    write_tiny(work / "tiny", "lfm2", layer_types=["conv", "full_attention"])
    assert "no place for KV scales" in quantize("tiny", *KV, "--dry-run")
    assert "vLLM will refuse" not in quantize("tiny", "--dry-run")


def test_an_attention_may_ask_its_cache_for_a_length(quantize, work):
    write_tiny(work / "tiny", "llama4_text", no_rope_layers=[1, 0])
    quantize("tiny", "-o", "kv", *KV, *TEXT)
    assert read_tensors(work / "kv")[f"{BLOCK}.self_attn.k_proj.k_scale"] > 0


def test_every_expert_has_its_peers_input_scale(quantize, work):
    write_tiny(work / "tiny", "mixtral", num_local_experts=32, num_experts_per_tok=1)
    quantize("tiny", "-o", "out", *FP4, *TEXT[:3], 16, "--format", "modelopt")
    written = read_tensors(work / "out")
    names = [f"{BLOCK}.block_sparse_moe.experts.{e}.w2.input_scale" for e in range(32)]
    assert len({float(written[name]) for name in names}) == 1
    assert read_settings(work / "out")["quant_algo"] == "NVFP4"


def test_each_step_lowers_the_kl_of_fp4_activations(quantize, work):
    def with_outliers(name, values):
        if "layernorm" in name:
            values[::16] *= 16
        elif any(f"{leaf}_proj" in name for leaf in ("q", "k", "v", "gate", "up")):
            values[:, ::16] /= 16
        return values

    rewritten(write_tiny(work / "tiny"), with_outliers, work / "tiny")
    text, kl = write_prose(work / "held-out.txt", seed=1), {}
    gptq = "--method", "gptq", *TEXT[:3], 1024
    for name, options in {"gptq": gptq, "smooth": FP4 + TEXT, "both": FP4 + gptq}.items():
        quantize("tiny", "-o", name, *options)
        settings = ["fp4", "fp4-static"] if name == "both" else ["fp4"]
        scores = evaluate_checkpoint("tiny", name, text, 512, settings).activations
        kl[name] = max(each.kl for each in scores.values())
    assert kl["both"] < 0.8 * kl["smooth"] < 0.4 * kl["gptq"]


def test_a_resumed_run_writes_the_same_bytes(quantize, run, work, monkeypatch):
    write_tiny(work / "tiny")
    arguments = "tiny", "--method", "gptq", *FP4, *KV, *TEXT
    quantize(*arguments, "-o", "whole")
    real = BlockQuantizer.run

    def interrupted(self, *feeds):
        if self.layers[0].startswith(BLOCK):
            raise KeyboardInterrupt
        return real(self, *feeds)

    with monkeypatch.context() as patch:
        patch.setattr(BlockQuantizer, "run", interrupted)
        assert run("quantize", *arguments, "-o", "resumed").status != 0
    assert "Resumed" in quantize(*arguments, "-o", "resumed")
    assert contents(work / "whole") == contents(work / "resumed")


def test_refusals(quantize, refusal, work):
    write_tiny(work / "tiny", "gpt2")
    assert "has no k_proj or qkv_proj" in refusal("tiny", *KV)
    quantize("tiny", "-o", "out")
    static = "tiny", "out", "--activations", "fp4-static"
    assert "has no input scales" in refusal(*static, command="eval")
    with_tensors(work / "tiny", {"transformer.h.0.attn.kv_scale": torch.ones(())})
    assert "drop --activations fp4" in refusal("tiny", *FP4)


def test_mxfp4_stays_exact(quantize, work):
    folder = write_tiny(work / "tiny", intermediate_size=96)
    tensors, exact = read_tensors(folder), {}
    for layer in [name.removesuffix(".weight") for name in tensors if "_proj." in name]:
        stored, exact[layer] = encode(layer, tensors.pop(f"{layer}.weight"), "mxfp4")
        tensors |= stored
    write_model(folder, tensors, json.loads((folder / "config.json").read_text()))
    quantize(folder, *FP4, *TEXT)
    checkpoint = Checkpoint.open(Source.find("tiny-nvfp4"))
    for layer, values in exact.items():
        assert torch.equal(checkpoint.dequantize(layer), values)
        assert checkpoint.input_scale(layer) > 0
