"""A block of Flux's size on one GPU: bfloat16, ours, and torchao's if it is installed.

python benchmarks/flux_block.py

It is FLUX.1's single-stream block without the rotary embedding, with random weights, on 512 text
tokens and the tokens of one square image. Nothing is compiled, though torchao is made for
torch.compile. The error is that of the block's update, against bfloat16's.
"""

import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvfp4_linear import quantize_model

WIDTH, HEAD, TEXT_TOKENS = 3072, 128, 512
IMAGE_SIDES, PIXELS_PER_TOKEN = (512, 1024), 16
ROUNDS, CALLS = 7, 5


class Block(nn.Module):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.norm_q, self.norm_k = nn.RMSNorm(HEAD, 1e-6), nn.RMSNorm(HEAD, 1e-6)
        self.proj_mlp = nn.Linear(width, 4 * width)
        self.proj_out = nn.Linear(5 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(functional.silu(condition))[:, None].chunk(3, dim=-1)
        normed = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        q, k, v = (f(normed).unflatten(-1, (-1, HEAD)) for f in (self.to_q, self.to_k, self.to_v))
        q, k, v = (each.transpose(1, 2) for each in (self.norm_q(q), self.norm_k(k), v))
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        hidden = functional.gelu(self.proj_mlp(normed), approximate="tanh")
        return x + gate * self.proj_out(torch.cat([attended, hidden], dim=-1))


def contenders() -> Iterator[tuple[str, Callable[[nn.Module], object]]]:
    """Each one's name, and what it does to a block in place."""
    yield "bfloat16", lambda block: None
    yield "nvfp4_linear", quantize_model
    yield "nvfp4_linear, fp8 activations", partial(quantize_model, activations="fp8")
    if find_spec("torchao") is None:
        print("torchao is not installed")
        return
    import torchao
    from torchao.prototype import mx_formats
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    configs = {
        "FP8 W8A8": Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()),
        "NVFP4 W4A16": mx_formats.NVFP4WeightOnlyConfig(),
    }
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0):
        configs["NVFP4 W4A4"] = mx_formats.NVFP4DynamicActivationNVFP4WeightConfig()
    for name, config in configs.items():
        yield f"torchao {torchao.__version__}, {name}", partial(quantize_, config=config)


def held_bytes(tensor: Tensor) -> int:
    """torchao's weights are subclasses that hold other tensors."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(held_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.nbytes


def milliseconds(run: Callable[[], object]) -> float:
    """The median of the rounds, for one call."""
    rounds = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(CALLS):
            run()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) / CALLS)
    return statistics.median(rounds)


def captured(run: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        original, condition = Block().bfloat16(), torch.randn(1, WIDTH).bfloat16()
        counts = [TEXT_TOKENS + (side // PIXELS_PER_TOKEN) ** 2 for side in IMAGE_SIDES]
        inputs = [torch.randn(1, count, WIDTH).bfloat16() for count in counts]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| Linears | Weights, MB | Tokens | Eager, ms | CUDA graph, ms | Error |")
    print("|---|---|---|---|---|---|")
    for name, change in contenders():
        change(block := copy.deepcopy(original))
        size = sum(map(held_bytes, (*block.parameters(), *block.buffers()))) / 1e6
        for x in inputs:
            run, expected = partial(block, x, condition), original(x, condition).float()
            error = (run() - expected).norm() / (expected - x).norm()
            times = f"{milliseconds(run):.2f} | {milliseconds(captured(run)):.2f}"
            print(f"| {name} | {size:.0f} | {x.shape[1]} | {times} | {error:.3f} |", flush=True)


if __name__ == "__main__":
    main()
