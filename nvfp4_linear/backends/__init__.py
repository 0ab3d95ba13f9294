"""The backends, and the choice between them."""

from nvfp4_linear.backends.base import Backend
from nvfp4_linear.backends.choice import (
    Choice,
    check_settings,
    choose_backend,
    choose_expert_backend,
)
from nvfp4_linear.backends.registry import BACKENDS
from nvfp4_linear.weight import Prepared

__all__ = [
    "BACKENDS",
    "Backend",
    "Choice",
    "Prepared",
    "check_settings",
    "choose_backend",
    "choose_expert_backend",
]
