"""Tiny random models that transformers can run, each with a tokenizer of single characters."""

import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, processors

from weight_tools.calibration.blockwise import Model
from weight_tools.calibration.kl import evaluate_checkpoint
from weight_tools.model.original import Original, OriginalConfig
from weight_tools.model.weights import Weights
from weight_tools.storage.reader import Reader

SPECIAL = ["<s>", "</s>", "<user>", "<assistant>"]
CHARACTERS = string.ascii_lowercase + " \n"
TEMPLATE = "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
CONTEXT = 32

_COMMON = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
_LLAMA = _COMMON | {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_MOE = _LLAMA | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "gemma3_text": _LLAMA | {"head_dim": 16, "sliding_window": 8},  # norms after its sublayers
    "gpt2": _COMMON | {"n_embd": 40, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT},  # Conv1D
    "mixtral": _MOE,  # experts stored singly, under other names than the model's
    "gpt_oss": _MOE | {"head_dim": 16, "sliding_window": 8},  # fused, interleaved and biased
}


def write_tiny(folder: Path, family: str = "llama", **changes) -> Path:
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, _LLAMA) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder: Path) -> None:
    vocabulary = {token: at for at, token in enumerate([*SPECIAL, *CHARACTERS])}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.add_special_tokens(SPECIAL)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def write_prose(path: Path, seed: int, characters: int = 4000) -> Path:
    """Random sentences; the words are the same under every seed."""
    spelling = random.Random(0)
    words = ["".join(spelling.choices(string.ascii_lowercase, k=4)) for _ in range(12)]
    path.write_text(" ".join(random.Random(seed).choices(words, k=characters // 5)))
    return path


def reference_logits(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    """From transformers' own way to load and run a model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        return model(tokens).logits


def open_model(folder: Path, device: str = "cpu") -> Model:
    reader = Reader(folder)
    original = Original.from_stored(OriginalConfig(folder), reader.specs)
    return Model(Weights.of_original(original, reader), device)


def kl(quantized: str) -> float:
    """Against ./tiny, on text that no test calibrates on."""
    text = write_prose(Path("held-out.txt"), seed=1)
    return evaluate_checkpoint("tiny", quantized, text, 512, ["a16"]).activations["a16"].kl
