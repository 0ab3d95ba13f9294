"""What the Hopper backend costs beside GPU time: start-up, host time and memory.

python benchmarks/hopper_overheads.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import Tensor, nn

from nvfp4_linear import NVFP4Linear
from nvfp4_linear.backends import BACKENDS
from nvfp4_linear.backends.kernel_cache import CACHE_VARIABLE, compile_jobs
from nvfp4_linear.quantize import quantize
from weight_tools import gpu
from weight_tools.gpu.contenders import Layer, contenders
from weight_tools.gpu.shapes import Shape, parse_shapes

FP8 = torch.float8_e4m3fn
LLAMA_8B = parse_shapes(gpu.LLAMA_8B)
WARM_UP = """
import time, torch
from nvfp4_linear.backends import BACKENDS
torch.zeros(1, device="cuda")
start = time.perf_counter()
BACKENDS["hopper"].warm_up(torch.device("cuda"), torch.bfloat16)
print(f"{time.perf_counter() - start:.1f}")
"""


def report_start_up() -> None:
    """In new processes, with TileLang's import counted and its own cache empty."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {CACHE_VARIABLE: cache, "TILELANG_CACHE_DIR": cache}
        for state in ("empty", "warm"):
            printed = subprocess.check_output([sys.executable, "-c", WARM_UP], env=environment)
            seconds = printed.split()[-1].decode()
            print(f"All kernels, {state} cache, {compile_jobs()} jobs: {seconds} s")


def host_microseconds(layer: Layer, x: Tensor, calls: int = 200) -> float:
    """Too few calls to fill the launch queue, so the host never waits for the GPU."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            layer(x)
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def report_host_time() -> None:
    for rows, columns in LLAMA_8B[:2]:  # one with whole tiles, one with shared ones
        weight = quantize(torch.randn(rows, columns, device="cuda"), "rtn")
        x = torch.randn(1, columns, device="cuda", dtype=torch.bfloat16)
        for name, contender in contenders(Shape(rows, columns), "hopper", "auto").items():
            layer, given = contender.make(weight), x.to(FP8) if contender.takes_fp8 else x
            with torch.inference_mode():
                inference = host_microseconds(layer, given)
            print(
                f"Host time at {rows}x{columns}, {name}: {inference:.1f} µs in inference mode, "
                f"{host_microseconds(layer, given):.1f} µs outside it"
            )


def report_memory() -> None:
    """Move a quantized model to the GPU, which repacks each layer there, and run it."""
    weights = 4 * sum(n * k for n, k in LLAMA_8B)
    for activations in ("a16", "fp8"):
        BACKENDS["hopper"].warm_up(torch.device("cuda"), torch.bfloat16, activations)
        layers = [NVFP4Linear(k, n, bias=False, activations=activations) for n, k in LLAMA_8B * 4]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        nn.ModuleList(layers).cuda()
        held = torch.cuda.memory_allocated() - before
        repacking = torch.cuda.max_memory_allocated() - before - held
        torch.cuda.reset_peak_memory_stats()
        for layer in layers:
            layer(torch.zeros(16, layer.in_features, device="cuda", dtype=torch.bfloat16))
        running = torch.cuda.max_memory_allocated() - before
        print(
            f"{activations}: {held * 8 / weights:.3f} bits a weight, {running * 8 / weights:.3f} "
            f"while 16 tokens run, and {repacking / 1e6:.0f} MB more while repacking"
        )
        del layers, layer


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    report_start_up()
    report_memory()
    report_host_time()
