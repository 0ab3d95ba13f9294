"""quantize_model: swap a model's linears and experts for quantized ones."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from nvfp4_linear import floats
from nvfp4_linear.backends import check_settings, choose_backend, choose_expert_backend
from nvfp4_linear.errors import NVFP4Error
from nvfp4_linear.linear import NVFP4Linear
from nvfp4_linear.messages import listed
from nvfp4_linear.model import pretrained
from nvfp4_linear.model.fused_experts import FusedExperts
from nvfp4_linear.model.selection import Selection, count_weights, select
from nvfp4_linear.model.structure import swap, uncompiled
from nvfp4_linear.quantize import METHODS, quantize
from nvfp4_linear.quantize.siblings import shared_global_scales
from nvfp4_linear.weight import NVFP4Weight

logger = logging.getLogger("nvfp4_linear")
Model = TypeVar("Model", bound=nn.Module)
_GPTQ = "gptq"
_SKIPPED = "_nvfp4_skipped"  # the attribute in which a model keeps the reasons


def quantize_model(
    model: Model,
    ignore: str | Iterable[str] = (),
    *,
    include: str | Iterable[str] = (),
    method: str = "search",
    calibration: Iterable[Any] | None = None,
    backend: str = "auto",
    activations: str = "auto",
) -> Model:
    """Replace the linears and the fused experts inside `model`, in place, and return it.

    What the policy spares, such as heads, routers and towers, stays as it is unless `include`
    matches it. So does whatever `ignore` matches (see `IgnoreRule`), and, with a warning, a layer
    that cannot be swapped safely. `skipped_layers` gives the reasons. A refusal changes nothing.

    `method` is "search", "rtn" or "gptq". The last needs `calibration`: batches, each of which is
    `forward`'s one argument, a tuple of its arguments or a mapping of its keywords.
    """
    root = uncompiled(model)
    if floats.is_linear(root):
        raise NVFP4Error(
            "A lone nn.Linear cannot be swapped in place; use NVFP4Linear.from_linear."
        )
    check_settings(backend, activations)
    _check_method(method, calibration)
    chosen = select(root, ignore, include)
    chosen.log()
    scales = shared_global_scales(_matrices(root, chosen))
    for name in chosen.aliases:
        choose = choose_expert_backend if name in chosen.experts else choose_backend
        matrix: Tensor = next(root.get_submodule(name).parameters())
        choose(matrix.device, backend, activations, matrix.dtype)
    calibrated = {} if calibration is None else _calibrated(root, chosen, calibration)

    def rounded(layer: str, matrix: Tensor) -> NVFP4Weight:
        if layer in calibrated:
            return calibrated.pop(layer).to(matrix.device)
        return quantize(matrix, "search" if method == _GPTQ else method, scales[layer])

    settings = {"backend": backend, "activations": activations}
    with pretrained.swapping(root):
        for name, aliases in chosen.aliases.items():  # by name, so each original is freed in turn
            if name in chosen.experts:
                layer = _experts(name, chosen.experts.pop(name), rounded, settings)
            else:
                matrix = floats.matrix_of(root.get_submodule(name))
                weight = rounded(name, matrix)
                layer = NVFP4Linear.from_weight(weight, None, dtype=matrix.dtype, **settings)
            swap(root, aliases, layer)
    _report(root, chosen)
    return model


def skipped_layers(model: nn.Module) -> dict[str, str]:
    """Why the last `quantize_model(model)` left each layer with a matrix in floats, by name."""
    if (skipped := vars(uncompiled(model)).get(_SKIPPED)) is None:
        raise NVFP4Error("This model has not been through quantize_model; call that first.")
    return dict(skipped)


def _check_method(method: str, calibration: object) -> None:
    if method not in (methods := (*METHODS, _GPTQ)):
        raise NVFP4Error(f"There is no method {method!r}; choose from {', '.join(methods)}.")
    if method == _GPTQ and calibration is None:
        raise NVFP4Error("method='gptq' runs the model. Give it calibration=[batch, ...].")
    if method != _GPTQ and calibration is not None:
        raise NVFP4Error(f"method={method!r} uses no calibration. Add method='gptq', or drop it.")


def _matrices(model: nn.Module, chosen: Selection) -> Iterator[tuple[str, Tensor]]:
    for name in chosen.aliases:
        if fused := chosen.experts.get(name):
            yield from ((f"{name}.{layer}", matrix) for layer, matrix, _ in fused.layers())
        else:
            yield name, floats.matrix_of(model.get_submodule(name))


def _experts(
    name: str,
    fused: FusedExperts,
    rounded: Callable[[str, Tensor], NVFP4Weight],
    settings: Mapping[str, str],
) -> nn.Module:
    stored: dict[str, Tensor] = {}
    for layer, matrix, bias in fused.layers():
        tensors = rounded(f"{name}.{layer}", matrix).to_stored()
        tensors |= {} if bias is None else {"bias": bias}
        stored |= {f"{layer}.{kind}": tensor for kind, tensor in tensors.items()}
    experts = fused.blank(**settings)
    experts._load_stored(stored, "", matrix.device, in_place=False)
    return experts


def _calibrated(
    model: nn.Module, chosen: Selection, calibration: Iterable[Any]
) -> dict[str, NVFP4Weight]:
    """Leaves the model as it was."""
    from nvfp4_linear.calibration.model import calibrate  # needs torch's private pytree

    with _experts_split(model, chosen):
        linears = {name: model.get_submodule(name) for name, _ in _matrices(model, chosen)}
        weights = calibrate(model, linears, calibration)
    if unused := [name for name in linears if name not in weights]:
        logger.warning("No batch passes through %s, so search was used there", listed(unused))
    return weights


@contextmanager
def _experts_split(model: nn.Module, chosen: Selection) -> Iterator[None]:
    try:
        for name, fused in chosen.experts.items():
            swap(model, chosen.aliases[name], fused.split())
        yield
    finally:
        for name, fused in chosen.experts.items():
            swap(model, chosen.aliases[name], fused.module)


def _report(model: nn.Module, chosen: Selection) -> None:
    vars(model)[_SKIPPED] = skipped = chosen.spared | chosen.unsafe
    quantized, total = count_weights(model)
    if not chosen.aliases:
        logger.warning("quantize_model changed nothing: the model has no layer to swap")
    logger.info(
        "quantize_model swapped %d layers and left %d: %s of %s weights (%.0f%%) are in NVFP4",
        *(len(chosen.aliases), len(skipped), f"{quantized:,}", f"{total:,}"),
        100 * quantized / max(total, 1),
    )
