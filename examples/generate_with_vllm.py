"""Continue a prompt with vLLM, from an NVFP4 checkpoint or a 16-bit one. Needs a GPU.

python examples/generate_with_vllm.py HuggingFaceTB/SmolLM2-135M-Instruct "Lobsters live"
"""

import argparse

from vllm import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompt")
    arguments = parser.parse_args()

    llm = LLM(arguments.model, quantization="nvfp4_tl")  # vLLM finds the plugin by itself
    [reply] = llm.generate(arguments.prompt, SamplingParams(max_tokens=16, temperature=0))
    print(arguments.prompt + reply.outputs[0].text)


if __name__ == "__main__":
    main()
