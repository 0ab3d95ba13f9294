"""Every backend. A new one is a folder beside this file, and a line here."""

from nvfp4_linear.backends.base import Backend
from nvfp4_linear.backends.hopper import HopperBackend
from nvfp4_linear.backends.mi300 import MI300Backend, MI350Backend
from nvfp4_linear.backends.mma import MMABackend
from nvfp4_linear.backends.reference import ReferenceBackend
from nvfp4_linear.backends.sm100 import SM100Backend
from nvfp4_linear.backends.sm120 import SM120Backend

_PREFERRED_FIRST = (
    HopperBackend(),
    SM100Backend(),
    SM120Backend(),
    MMABackend(),
    MI300Backend(),
    MI350Backend(),
    ReferenceBackend(),
)
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in _PREFERRED_FIRST}
