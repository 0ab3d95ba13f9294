"""Choose the first backend that runs on a device and proves itself there."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from nvfp4_linear.backends.base import Backend
from nvfp4_linear.backends.chips import architecture
from nvfp4_linear.backends.registry import BACKENDS
from nvfp4_linear.errors import KernelError, NVFP4Error
from nvfp4_linear.precision import SETTINGS, precision_of

logger = logging.getLogger("nvfp4_linear")


class Choice(NamedTuple):
    backend: Backend
    reason: str
    is_fallback: bool = False  # a preferred backend failed, or a GPU is left with the reference

    def __str__(self) -> str:
        return f"{self.backend.name} backend ({self.backend.summary}): {self.reason}"


@functools.cache
def announce(layer: str, choice: Choice) -> None:
    """Log each distinct choice of a kind of layer once."""
    level = logging.WARNING if choice.is_fallback else logging.INFO
    logger.log(level, "%s uses the %s", layer, choice)


def check_settings(backend: str, activations: str) -> None:
    """Refuse a backend or an activation precision that this version does not have."""
    for setting, value, known in (
        ("backend", backend, ("auto", *BACKENDS)),
        ("activations", activations, SETTINGS),
    ):
        if value not in known:
            raise NVFP4Error(
                f"{setting}={value!r} is not available; choose from {', '.join(known)}."
            )


def objection(backend: Backend, arch: str, activations: str = "auto") -> str | None:
    """Why `backend` is not made for this architecture and precision, or None if it is."""
    if not backend.runs_on(arch):
        return f"{backend.name} needs {backend.needs}, and the device is {arch}"
    if (precision := precision_of(activations)) not in ("auto", *backend.precisions):
        return f"{backend.name} has no {precision} activations"
    if precision not in ("auto", *backend.precisions_on(arch)):
        return f"{backend.name} has no {precision} activations on {arch}"
    return None


def choose_backend(
    device: torch.device,
    backend: str = "auto",
    activations: str = "auto",
    dtype: torch.dtype | None = None,
) -> Choice:
    """The first backend that runs on `device`, or the named one, which must.

    Given a `dtype`, the backend's kernels for it are loaded, and have passed their self-check.
    """
    check_settings(backend, activations)
    arch = architecture(device)
    if backend != "auto":
        remedy = "Choose another, or backend='auto'; `weight_tools doctor` shows which work here."
        if cause := objection(BACKENDS[backend], arch, activations):
            raise NVFP4Error(f"backend={backend!r} cannot run: {cause}. {remedy}")
        if cause := _failure(BACKENDS[backend].warm_up, device, dtype, activations):
            raise KernelError(f"backend={backend!r} cannot run: {cause} {remedy}")
        return Choice(BACKENDS[backend], "it was asked for by name")

    objections, failures = [], []
    for candidate in BACKENDS.values():
        if cause := objection(candidate, arch, activations):
            objections.append(cause)
        elif cause := _failure(candidate.warm_up, device, dtype, activations):
            failures.append(f"{candidate.name} failed: {cause}")
        elif failures:
            return Choice(candidate, " ".join(failures), is_fallback=True)
        elif candidate.name == "reference" and device.type != "cpu":
            return Choice(candidate, "; ".join(objections), is_fallback=True)
        else:
            return Choice(candidate, f"it is the default for {arch}")
    raise AssertionError("the reference backend runs everywhere")


def choose_expert_backend(
    device: torch.device,
    backend: str = "auto",
    activations: str = "auto",
    dtype: torch.dtype | None = None,
) -> Choice:
    """As `choose_backend`. The choice's reason also says how the experts run, for the log."""
    choice = choose_backend(device, backend, activations, dtype)
    if backend == precision_of(activations) == "auto" and choice.backend.name == "sm100":
        choice = choose_backend(device, backend, "a16", dtype)  # mma, which has grouped kernels
    how = "experts run in its grouped kernels"
    if not choice.backend.groups_experts:
        how = "it has no grouped kernel, so experts run one at a time"
    elif dtype is not None and (cause := _failure(choice.backend.warm_up_experts, device, dtype)):
        if backend != "auto":
            raise KernelError(f"backend={backend!r} cannot run experts: {cause}")
        choice, how = choice._replace(is_fallback=True), f"experts run one at a time. {cause}"
    return choice._replace(reason=f"{choice.reason}; {how}")


@functools.cache
def _failure(
    warm_up: Callable[..., None], device: torch.device, dtype: torch.dtype | None, *settings: str
) -> str | None:
    """What went wrong in warming a backend up. It is tried once, however many layers ask."""
    try:
        if dtype is not None:
            warm_up(device, dtype, *settings)
    except KernelError as error:
        return str(error)
    return None
