"""The errors that a user can mend. Each says what was found, what was expected and what to do."""


class NVFP4Error(ValueError):
    """A weight, checkpoint, input or setting that cannot be used."""


class KernelError(RuntimeError):
    """A kernel cannot be used on this machine."""


class CompileError(KernelError):
    """A kernel could not be built on this machine."""
