"""The time and peak memory of `weight_tools quantize`, beside llm-compressor's.

    python benchmarks/quantize.py [--device cpu|cuda] [--blocks N]

Each contender quantizes a random model of N blocks shaped like Llama 3.2 1B's, then one of 10 N, in
a process of its own. Imports and a warm-up are not timed; flushing the output to disk is.
llm-compressor runs `model_free_ptq`, which loads no model either, and rounds as our `rtn` does.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

BLOCK = {
    "self_attn.q_proj": (2048, 2048),
    "self_attn.k_proj": (512, 2048),
    "self_attn.v_proj": (512, 2048),
    "self_attn.o_proj": (2048, 2048),
    "mlp.gate_proj": (8192, 2048),
    "mlp.up_proj": (8192, 2048),
    "mlp.down_proj": (2048, 8192),
}
BLOCK_WEIGHTS = sum(map(math.prod, BLOCK.values()))
Contender = Callable[[Path, Path, str], None]


def ours(method: str, source: Path, output: Path, device: str) -> None:
    from weight_tools.rewrite.from_floats import quantize_checkpoint

    report = quantize_checkpoint(str(source), output, method, format_name="compressed-tensors")
    assert report.device == device, f"ran on {report.device}"


def llm_compressor(source: Path, output: Path, device: str) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(source, output, "NVFP4A16", device="cuda:0" if device == "cuda" else device)
    for path in output.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def make_models(root: Path, sizes: list[int]) -> str:
    """Write a model of each size, and a small one to warm up on. Returns the set-up's name."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = {n: torch.randn(s, device=device).mul_(0.02).bfloat16().cpu() for n, s in BLOCK.items()}
    for size in (0, *sizes):
        (folder := root / str(size)).mkdir()
        tensors = {
            f"model.layers.{at}.{name}.weight": (matrix if size else matrix[:128]).clone()
            for at in range(size or 1)
            for name, matrix in block.items()
        }
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    os.sync()
    gpu = f"{torch.cuda.get_device_name()}, " if device == "cuda" else ""
    return f"{gpu}torch {torch.__version__}, CPU threads: {torch.get_num_threads()}"


def preload(contender: str) -> None:
    is_peer = contender == "llm-compressor"
    importlib.import_module("llmcompressor" if is_peer else "weight_tools.rewrite.from_floats")


def measure(contender: Contender, root: Path, sizes: list[int], device: str) -> list[str]:
    """A table row's cells for each size. Sizes ascend, so the process's peak is the last one's."""
    import torch

    rows = []
    for size in (0, *sizes):
        with (root / "log").open("a") as log, redirect_stdout(log), redirect_stderr(log):
            wall, cpu = time.perf_counter(), time.process_time()
            contender(root / str(size), root / "output", device)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        shutil.rmtree(root / "output")
        ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        gpu = f"{torch.cuda.max_memory_allocated() / 1e6:.0f}" if device == "cuda" else "-"
        speed = size * BLOCK_WEIGHTS / wall / 1e6
        rows.append(f"{size} | {wall:.2f} | {cpu:.2f} | {speed:.0f} | {ram / 1e6:.0f} | {gpu}")
    return rows[1:]


def new_process() -> ProcessPoolExecutor:
    """This process never imports torch, because a child inherits its parent's peak memory."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--blocks", type=int, default=1, help="in the smaller model")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sizes = [options.blocks, 10 * options.blocks]
    contenders: dict[str, Contender] = {m: partial(ours, m) for m in ("search", "rtn")}
    if importlib.util.find_spec("llmcompressor"):
        contenders["llm-compressor"] = llm_compressor
    else:
        print("llm-compressor is not installed, and is left out.")
    with tempfile.TemporaryDirectory() as folder:
        processes = {name: new_process() for name in contenders}
        imports = [process.submit(preload, name) for name, process in processes.items()]
        with new_process() as process:
            print(process.submit(make_models, Path(folder), sizes).result())
        wait(imports)
        print("| Method | Blocks | Wall s | CPU s | M weights/s | Peak RAM, MB | Peak GPU, MB |")
        print("|---" * 7 + "|")
        for name, contender in contenders.items():
            with processes[name] as process:
                rows = process.submit(measure, contender, Path(folder), sizes, options.device)
            for row in rows.result():
                print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
