"""Take a tiny model of an architecture through everything, as docs/models.md describes.

    python -m tests.integration.sweep [ARCHITECTURE ...]

puts the results in that page's table, and prints the reason for each that is not "yes". With no
names, it takes those that the table lacks: empty the table to start afresh.
"""

import functools
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from torch.nn.functional import normalize

import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Error
from tests.integration import engine
from tests.integration.architectures import HIDDEN, served_architectures, write_tiny
from tests.integration.checkpoints import PROMPT, TOLERANCE, dequantized_model
from tests.integration.processes import Runner, shim_environment
from tests.integration.release_files import OPTIONS, as_released, with_released_names
from tests.weight_tools.tiny import open_model, write_prose, write_tokenizer
from weight_tools.calibration.kl import TEXT_SEED, evaluate_checkpoint
from weight_tools.calibration.text import text_windows
from weight_tools.model.faults import verify_checkpoint
from weight_tools.rewrite.from_floats import Text, quantize_checkpoint

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
STAGES = "quantize", "transformers", "eval", "gptq", "vllm"
YES, REFUSED, NOT_RUN, FAILS = "yes", "refused", "not run", "**fails**"
IN_PART, AS_FLOATS, LOADS = "in part", "as floats", "loads"
TOKENS = 32
ROUNDING = 0.12  # NVFP4 changes a random matrix by about 0.085 of its norm


class NotRun(Exception):
    """The unquantized model cannot do this either."""


class Trial:
    """Each stage is a method, which raises unless all is well. It may return a lesser verdict."""

    def __init__(self, architecture, folder, run):
        self.architecture, self.folder, self.run = architecture, folder, run

    def row(self):
        cells, reasons = zip(*map(self.verdict, STAGES), strict=True)
        for stage, cell, reason in zip(STAGES, cells, reasons, strict=True):
            print(f"{self.architecture}, {stage}: {cell}. {reason}", flush=True)
        return cells

    def verdict(self, stage):
        """The table's cell, and the reason for it."""
        try:
            with torch.no_grad():
                return getattr(self, stage)() or (YES, "")
        except NotRun as reason:
            return NOT_RUN, str(reason)
        except NVFP4Error as refusal:
            return REFUSED, str(refusal)
        except Exception:
            return FAILS, traceback.format_exc()

    @functools.cached_property
    def original(self):
        try:
            return with_released_names(write_tiny(self.folder / "original", self.architecture))
        except Exception as error:
            raise NotRun(f"No tiny model can be made: {error}") from error

    @functools.cached_property
    def quantized(self):
        self.warnings = quantize_checkpoint(str(self.original), self.folder / "search").warnings
        return self.folder / "search"

    @functools.cached_property
    def floats(self):
        return self._load(self.original)

    @functools.cached_property
    def dequantized(self):
        return dequantized_model(self.quantized)

    def quantize(self):
        verdict = verify_checkpoint(str(self.quantized))
        assert not verdict.faults and not verdict.warnings, verdict
        found = self.dequantized.state_dict()
        for name, tensor in self.floats.state_dict().items():
            assert torch.dist(found[name].float(), tensor) <= ROUNDING * tensor.float().norm(), name

    def transformers(self):
        model = self._load(self.quantized)
        _assert_close(_logprobs(model, [PROMPT]), _logprobs(self.dequantized, [PROMPT]))

    def eval(self):
        folders = str(self.original), str(self.quantized)
        model = open_model(self.original)
        text = None if model.has_head else write_prose(self.folder / "text.txt", seed=1)
        report = evaluate_checkpoint(*folders, text, TOKENS, ["a16"])
        windows = text_windows(model, text, TOKENS, TEXT_SEED, "--text")
        found, expected = report.activations["a16"].kl, self._kl(self.dequantized, windows)
        assert abs(found - expected) < 0.01 * expected, (found, expected)

    def gptq(self):
        text = Text(write_prose(self.folder / "text.txt", seed=0), 4 * TOKENS)
        report = quantize_checkpoint(str(self.original), self.folder / "gptq", "gptq", text=text)
        windows = text_windows(open_model(self.original), *text[:3], "--calibration")
        found = self._kl(dequantized_model(self.folder / "gptq"), windows)
        assert found < (searched := self._kl(self.dequantized, windows)), (found, searched)
        return next(((IN_PART, each) for each in report.warnings if "search" in each), None)

    def vllm(self):
        served = self.run(_ask, as_released(self.quantized, self.folder / "served"))
        if served.raised is None and self._agrees(*served.value):
            return None
        self.dequantized.save_pretrained(floats := self.folder / "dequantized")
        write_tokenizer(floats)
        control = self.run(_ask, as_released(floats, self.folder / "control"))
        if control.raised is not None and served.raised is not None:
            return self._loads(f"In floats: {control.raised}\nIn NVFP4: {served.raised}")
        _assert_close(served.value, control.value)
        assert control.value[1].std(dim=0).max() > 10 * TOLERANCE, "it ignores its input"
        return AS_FLOATS, "vLLM's own result in floats is not that of transformers."

    def _loads(self, reason):
        if (control := self.run(_load, self.folder / "control")).raised is not None:
            raise NotRun(f"{reason}\n{control.log}")
        served = self.run(_load, self.folder / "served")
        if "only supports NVFP4 (modelopt_fp4)" in (served.raised or ""):
            assert "vLLM will refuse" in str(self.warnings), "quantize gave no warning"
            return REFUSED, served.raised
        found, expected = ({n: x.bfloat16() for n, x in o.value.items()} for o in (served, control))
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
        if unset := [name for name, values in expected.items() if values.isnan().any()]:
            raise NotRun(f"{reason}\nIn floats, nothing is loaded into {unset}")
        return LOADS, reason

    def _agrees(self, tokens, logprobs):
        if self.dequantized.can_generate():
            expected = _logprobs(self.dequantized, [tokens])[0]
        else:  # an embedding is the last token's state
            expected = normalize(self.dequantized(torch.tensor([tokens]))[0][0, -1], dim=0)
        return logprobs.shape == expected.shape and (logprobs - expected).abs().max() <= TOLERANCE

    def _load(self, folder):
        return getattr(transformers, self.architecture).from_pretrained(folder, dtype=torch.float32)

    def _kl(self, model, windows):
        truth, guess = (_logprobs(each, windows)[:, :-1] for each in (self.floats, model))
        return float((truth.exp() * (truth - guess)).sum(dim=-1).mean())


def _logprobs(model, tokens):
    """A model without a head gets its embeddings for one."""
    if model.config.model_type == "blip-2":  # which insists on an image
        model = model.language_model
    torch.manual_seed(0)  # a diffusion model starts from a random canvas
    inputs = {"input_ids": torch.as_tensor(tokens)}
    if _is_draft(model.config):  # which reads its target's states and cache, and no tokens
        cache = {kind: torch.randn(2, 1, 2, 8, 64) for kind in model.model.config.layer_types}
        inputs = {"inputs_embeds": torch.randn(1, 8, 2 * HIDDEN), "shared_kv_states": cache}
    output = model(**inputs, use_cache=False)
    logits = output.logits if "logits" in output else output[0] @ model.embed_tokens.weight.T
    return logits.log_softmax(dim=-1)


def _is_draft(config):
    return config.model_type.endswith("_assistant")


def _assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


def _options(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    options = OPTIONS.get(config.architectures[0]) or OPTIONS.get(config.model_type, {})
    return {"language_model_only": True, "skip_tokenizer_init": False} | options


def _ask(folder):
    llm = engine.start(folder, **_options(folder))
    if llm.model_config.runner_type == "generate":
        return engine.answer(llm)
    [reply] = llm.embed([{"prompt_token_ids": PROMPT}], use_tqdm=False)
    return PROMPT, torch.tensor(reply.outputs.embedding)


def _load(folder):
    if _is_draft(transformers.AutoConfig.from_pretrained(folder)):
        target = write_tiny(folder.with_name("target"), "Gemma4ForCausalLM")
        return engine.loaded_floats(folder, draft_of=target)
    return engine.loaded_floats(folder, **_options(folder))


def published():
    """Each architecture's cells. Those with the same cells share a row."""
    rows = (line.strip("| ").split(" | ") for line in _page()[1].splitlines())
    return {name: tuple(cells) for *cells, names in rows for name in names.split(", ")}


def publish(results):
    rows = defaultdict(list)
    for name in sorted(results, key=str.lower):
        rows[results[name]].append(name)
    in_order = sorted(rows, key=lambda cells: [cell != YES for cell in cells] + list(cells))
    table = "".join(f"| {' | '.join(cells)} | {', '.join(rows[cells])} |\n" for cells in in_order)
    before, _, after = _page()
    PAGE.write_text(before + table + after)


def _page():
    """The text before the rows of results, those rows, and the rest."""
    return re.fullmatch(
        r"(?s)(.*Architectures \|\n[-|]+\n)((?:\|[^\n]*\n)*)(.*)", PAGE.read_text()
    ).groups()


def main(architectures, scratch):
    run = Runner(shim_environment(scratch, scratch / "bytecode"), scratch)
    missing = (name for name in run(served_architectures).value if name not in published())
    for architecture in architectures or missing:
        with tempfile.TemporaryDirectory() as folder:
            cells = Trial(architecture, Path(folder), run).row()
        publish(published() | {architecture: cells})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
