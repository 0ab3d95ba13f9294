"""Continue a prompt with an NVFP4 checkpoint in transformers. Needs no GPU.

weight_tools quantize HuggingFaceTB/SmolLM2-135M-Instruct
python examples/generate_with_transformers.py SmolLM2-135M-Instruct-nvfp4 "Lobsters live"
"""

import argparse

import torch
from transformers import pipeline

import nvfp4_tl.transformers  # noqa: F401  (teaches transformers the format)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint")
    parser.add_argument("prompt")
    arguments = parser.parse_args()

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    generate = pipeline("text-generation", arguments.checkpoint, dtype=dtype)
    [reply] = generate(arguments.prompt, max_new_tokens=16, do_sample=False)
    print(reply["generated_text"])


if __name__ == "__main__":
    main()
