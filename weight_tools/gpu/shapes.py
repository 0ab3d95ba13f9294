"""The matrix shapes and token counts to measure."""

import re
from typing import NamedTuple

from nvfp4_linear.checkpoint.files import CONFIG, read_json
from nvfp4_linear.errors import NVFP4Error
from weight_tools.storage.source import Source

_COUNT = "[1-9][0-9]{0,6}"


class Shape(NamedTuple):
    rows: int  # N, the outputs
    columns: int  # K, the inputs

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def parse_shapes(text: str) -> list[Shape]:
    if not re.fullmatch(rf"{_COUNT}x{_COUNT}(,{_COUNT}x{_COUNT})*", text):
        raise NVFP4Error(f"--shapes is {text!r}; expected a list of NxK, as in 6144x4096,1024x512.")
    return [Shape(*map(int, shape.split("x"))) for shape in dict.fromkeys(text.split(","))]


def parse_tokens(text: str) -> list[int]:
    if not re.fullmatch(rf"{_COUNT}(,{_COUNT})*", text):
        raise NVFP4Error(f"--tokens is {text!r}; expected a list of counts, as in 1,16,2048.")
    return sorted(set(map(int, text.split(","))))


def model_shapes(model: str) -> list[Shape]:
    """A dense decoder layer as vLLM fuses it: qkv, o, gate_up and down. Fetches no weights."""
    path = Source.find(model).folder / CONFIG
    config = read_json(path)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]

    def size(key: str, default: int | None = None) -> int:
        value = config.get(key) or default
        if type(value) is not int or value < 1:
            raise NVFP4Error(
                f"{path}: {key} is {value!r}; expected a positive integer. "
                "Give this model's shapes with --shapes."
            )
        return value

    for key in ("num_experts", "num_local_experts", "n_routed_experts", "kv_lora_rank"):
        if config.get(key):
            raise NVFP4Error(
                f"{path} sets {key}, so its layers are not qkv, o, gate_up and down. "
                "Give this model's shapes with --shapes."
            )
    hidden, inner = size("hidden_size"), size("intermediate_size")
    heads = size("num_attention_heads")
    head = size("head_dim", hidden // heads)
    qkv = (heads + 2 * size("num_key_value_heads", heads)) * head
    sizes = (qkv, hidden), (hidden, heads * head), (2 * inner, hidden), (hidden, inner)
    return [Shape(*pair) for pair in dict.fromkeys(sizes)]
