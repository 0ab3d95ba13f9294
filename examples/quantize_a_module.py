"""Give a PyTorch module 4-bit linear layers, and see what that saves and costs.

python examples/quantize_a_module.py
"""

import torch
from torch import nn

from nvfp4_linear import quantize_model


def megabytes(model: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6


@torch.inference_mode()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(576, 1536), nn.GELU(), nn.Linear(1536, 576))
    model.to(device, torch.bfloat16)
    x = torch.randn(8, 576, device=device, dtype=torch.bfloat16)
    size, expected = megabytes(model), model(x)

    quantize_model(model)

    print(model)
    print(f"Size: {size:.1f} MB -> {megabytes(model):.1f} MB")
    print(f"Relative error: {(model(x) - expected).norm() / expected.norm():.2f}")


if __name__ == "__main__":
    main()
