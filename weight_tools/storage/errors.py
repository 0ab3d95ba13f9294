"""Which failures leave a job's progress worth keeping."""

from nvfp4_linear.errors import NVFP4Error


class TransientError(NVFP4Error):
    """A failure that proves nothing about the model, so that the same command may yet succeed."""
