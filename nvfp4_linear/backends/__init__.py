"""The backends, and the choice between them."""

from nvfp4_linear.backends.base import Backend, Prepared
from nvfp4_linear.backends.choice import Choice, check_settings, choose_backend
from nvfp4_linear.backends.registry import BACKENDS

__all__ = ["BACKENDS", "Backend", "Choice", "Prepared", "check_settings", "choose_backend"]
