"""What transformers makes of a Llama that ModelOpt or llm-compressor wrote.

The weights are decoded here, without the product's code. Where the checkpoint asks for them, vLLM's
FP8 layers and FP8 KV cache are imitated, as those round more than the weights.
"""

from functools import partial

import torch

from tests.integration.checkpoints import TOLERANCE, read

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantized(tensors, layer):
    """The weight of any layer, as float32."""
    weight = tensors.get(f"{layer}.weight_packed", tensors.get(f"{layer}.weight"))
    scale = tensors.get(f"{layer}.weight_scale", torch.ones(())).float()
    if weight.dtype != torch.uint8:
        return weight.float() * scale
    codes = torch.stack([weight & 15, weight >> 4], dim=-1).flatten(1)
    values = E2M1[codes.long()] * scale.repeat_interleave(16, dim=1)
    if f"{layer}.weight_scale_2" in tensors:
        return values * tensors[f"{layer}.weight_scale_2"]
    return values / tensors[f"{layer}.weight_global_scale"]


def kv_scales(tensors, block):
    """The scales of K and V; 1 if there are none."""
    attention = f"model.layers.{block}.self_attn"
    names = ((f"{attention}.{x}_scale", f"{attention}.{x}_proj.{x}_scale") for x in "kv")
    return [float(tensors.get(first, tensors.get(second, 1))) for first, second in names]


def through_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def share_fp8_scales(tensors):
    """vLLM runs FP8 q, k and v with one scale each as one matrix, rounded again to the largest."""
    for block in range(2):
        layers = [f"model.layers.{block}.self_attn.{x}_proj" for x in "qkv"]
        scales = [tensors.get(f"{layer}.weight_scale") for layer in layers]
        if scales[0] is None or scales[0].ndim:
            continue
        for layer, scale in zip(layers, scales, strict=True):
            values = (tensors[f"{layer}.weight"].half() * scale).float()
            tensors[f"{layer}.weight"] = (values / max(scales)).clamp(-448, 448).to(FP8)
            tensors[f"{layer}.weight_scale"] = max(scales)


def round_input(static_scale, _, inputs):
    (x,) = inputs
    by_token = x.abs().amax(dim=-1, keepdim=True) / 448
    return through_fp8(x, by_token if static_scale is None else static_scale)


def expected_logprobs(folder, tokens, fp8_cache):
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

    tensors, config = read(folder)
    share_fp8_scales(tensors)
    config.pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        layer = name.removesuffix(".weight")
        parameter.data = dequantized(tensors, layer)
        if name in tensors and tensors[name].dtype == FP8:
            hook = partial(round_input, tensors.get(f"{layer}.input_scale"))
            model.get_submodule(layer).register_forward_pre_hook(hook)

    class Fp8Cache(DynamicCache):
        def update(self, key, value, block, *args, **kwargs):
            key, value = map(through_fp8, (key, value), kv_scales(tensors, block))
            return super().update(key, value, block, *args, **kwargs)

    with torch.no_grad():
        cache = Fp8Cache() if fp8_cache else None
        return model.eval()(torch.tensor([tokens]), cache=cache).logits[0].log_softmax(-1)


def assert_matches_its_tool(answer, folder, fp8_cache=False):
    tokens, logprobs = answer
    expected = expected_logprobs(folder, tokens, fp8_cache)
    torch.testing.assert_close(logprobs, expected, atol=TOLERANCE, rtol=0)
