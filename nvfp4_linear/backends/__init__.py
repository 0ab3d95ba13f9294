"""The backends, and the choice between them."""

from typing import NamedTuple

import torch

from nvfp4_linear.backends.base import Backend, Prepared
from nvfp4_linear.backends.hopper import HopperBackend
from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.errors import NVFP4Error

__all__ = ["BACKENDS", "Backend", "Choice", "Prepared", "check_settings", "choose_backend"]

# Fastest first.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (HopperBackend(), ReferenceBackend())
}
ACTIVATIONS = ("auto", "a16")


class Choice(NamedTuple):
    backend: Backend
    reason: str

    def __str__(self) -> str:
        return f"{self.backend.name} backend ({self.backend.summary}): {self.reason}"


def check_settings(backend: str, activations: str) -> None:
    """Refuse a backend or an activation precision that this version does not have."""
    for setting, value, known in (
        ("backend", backend, ("auto", *BACKENDS)),
        ("activations", activations, ACTIVATIONS),
    ):
        if value not in known:
            raise NVFP4Error(
                f"{setting}={value!r} is not available; choose from {', '.join(known)}."
            )


def choose_backend(
    device: torch.device, backend: str = "auto", activations: str = "auto"
) -> Choice:
    """The fastest backend that runs on `device`, or the named one, which must."""
    check_settings(backend, activations)
    if backend != "auto":
        if objection := BACKENDS[backend].objection(device):
            raise NVFP4Error(
                f"backend={backend!r} cannot run: {objection}. Use a device that it supports, "
                "or backend='auto'."
            )
        return Choice(BACKENDS[backend], "it was asked for by name")
    objections: list[str] = []
    for candidate in BACKENDS.values():
        if (objection := candidate.objection(device)) is None:
            return Choice(candidate, "; ".join(objections) or f"it is the fastest for {device}")
        objections.append(objection)
    raise AssertionError("the reference backend runs everywhere")
