"""The errors that a user can mend. Each says what was found, what was expected and what to do."""


class NVFP4Error(ValueError):
    """A weight, checkpoint, input or setting that cannot be used."""


class CompileError(RuntimeError):
    """A kernel could not be built on this machine."""
