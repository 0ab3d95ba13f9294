"""What FP8 activations and the shortlist head cost in accuracy, through the device's own backend.

python benchmarks/kernel_accuracy.py ORIGINAL QUANTIZED TEXT
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import nvfp4_tl.transformers  # noqa: F401
from nvfp4_linear import NVFP4Linear, fused_ops

WINDOW = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kl(expected: Tensor, found: Tensor) -> Tensor:
    """For each position, from logits."""
    expected, found = (logits.float().log_softmax(dim=-1) for logits in (expected, found))
    return (expected.exp() * (expected - found)).sum(dim=-1)


def load(folder: str, activations: str) -> Any:
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config["activations"] = activations
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.bfloat16).to(
        DEVICE
    )


def report_activations(original: Any, quantized: str, windows: Tensor) -> None:
    for activations in ("a16", "fp8"):
        model = load(quantized, activations)
        mean = torch.cat([kl(original(ids).logits, model(ids).logits) for ids in windows]).mean()
        print(f"KL from the original with {activations}: {mean:.4f}")


def report_shortlist(model: Any, windows: Tensor) -> None:
    head = model.get_output_embeddings()
    copy = NVFP4Linear.from_linear(head, activations="a16")
    rows = defaultdict(list)
    for ids in windows:
        x = model.get_decoder()(ids).last_hidden_state[0]
        exact, heads = head(x), {"quantized": copy(x), "shortlist": copy(x)}
        fused_ops.rescore(heads["shortlist"], x, head.weight, None, copy.backend)
        for name, logits in heads.items():
            agrees = logits.argmax(dim=1) == exact.argmax(dim=1)
            rows[name].append(torch.stack([agrees.float(), kl(exact, logits)]))
    for name, results in rows.items():
        agreement, mean = torch.cat(results, dim=1).mean(dim=1).tolist()
        print(f"The {name} head: the same greedy token at {agreement:.3%}, KL {mean:.5f}")


@torch.inference_mode()
def main(original: str, quantized: str, text: Path) -> None:
    tokens = AutoTokenizer.from_pretrained(original)(text.read_text(encoding="utf-8")).input_ids
    windows = torch.tensor(tokens[: len(tokens) // WINDOW * WINDOW]).view(-1, 1, WINDOW).to(DEVICE)
    print(f"{windows.numel()} positions, on {DEVICE}")
    exact = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32).to(DEVICE)
    report_activations(exact, quantized, windows)
    report_shortlist(load(quantized, "a16"), windows)


if __name__ == "__main__":
    typer.run(main)
