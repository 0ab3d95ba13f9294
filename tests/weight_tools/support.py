"""Small model folders to run the command on."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
INDEX = "model.safetensors.index.json"
LINEARS = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (80, 64),
    "mlp.up_proj": (80, 64),
    "mlp.down_proj": (64, 80),
}


def llama_tensors(dtype: torch.dtype = torch.bfloat16) -> dict[str, torch.Tensor]:
    shapes = {
        "model.embed_tokens.weight": (96, 64),
        "model.norm.weight": (64,),
        "lm_head.weight": (96, 64),
    }
    for block in range(2):
        shapes[f"model.layers.{block}.self_attn.q_proj.bias"] = (64,)
        shapes |= {f"model.layers.{block}.{name}.weight": size for name, size in LINEARS.items()}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(s, generator=generator).to(dtype) for name, s in shapes.items()}


def write_model(
    folder: Path, tensors: dict[str, torch.Tensor], config: dict = CONFIG, shards: int = 1
) -> Path:
    """Shards are dealt like cards, so that q, k and v land in different files."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {name: f"part-{at % shards}.safetensors" for at, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_pickled(folder: Path, tensors: dict, shards: int = 1, **options) -> Path:
    """Like `write_model`, as PyTorch .bin files."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    files = [f"pytorch_model-{at}.bin" for at in range(shards)]
    weight_map = {name: files[at % shards] for at, name in enumerate(tensors)}
    for file in files:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        torch.save(part, folder / (file if shards > 1 else "pytorch_model.bin"), **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def read_settings(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit(folder: Path, tensors: dict | None = None, **settings) -> Path:
    """Change a model's tensors, dropping those set to None, and its quantization_config."""
    changed = read_tensors(folder) | (tensors or {})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    return write_model(folder, {k: v.clone() for k, v in changed.items() if v is not None}, config)


def contents(folder: Path) -> dict[str, bytes | None]:
    """Everything under `folder`, hidden files included."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
