"""GPTQ over a model: `block` quantizes one block, and `model` takes any module through them all."""
