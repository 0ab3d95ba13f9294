"""The time of `weight_tools quantize --method gptq` on a random model of Llama 3.1 8B's shape.

    python benchmarks/gptq.py [--blocks 32]

The text is random words, as many as calibration takes by default. The whole model needs 22 GB of
disk.
"""

import tempfile
import time
from pathlib import Path

import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from weight_tools.gpu.device import best_device
from weight_tools.rewrite.from_floats import Text, quantize_checkpoint

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
PARAGRAPHS, WORDS = 256, 512


def write_model(folder: Path, blocks: int) -> None:
    config = LlamaConfig(**SHAPE, num_hidden_layers=blocks)
    with torch.device(best_device()):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def write_text(path: Path) -> None:
    paragraphs = torch.randint(SHAPE["vocab_size"], (PARAGRAPHS, WORDS)).tolist()
    path.write_text("\n\n".join(" ".join(f"w{i}" for i in words) for words in paragraphs))


def main(blocks: int = 32) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        model, text, output = (Path(folder, name) for name in ("model", "text.txt", "output"))
        write_model(model, blocks)
        write_text(text)
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        report = quantize_checkpoint(str(model), output, "gptq", text=Text(text))
        seconds = time.perf_counter() - start
    memory = torch.cuda.max_memory_allocated() / 1e9
    print(f"{blocks} blocks on {report.device}: {seconds:.0f} s, {memory:.1f} GB of GPU memory")


if __name__ == "__main__":
    typer.run(main)
