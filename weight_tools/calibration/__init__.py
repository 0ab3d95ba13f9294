"""Running a stored model on text with transformers' own classes, one decoder block at a time."""

from importlib.util import find_spec

from nvfp4_linear.errors import NVFP4Error

if find_spec("transformers") is None:
    raise NVFP4Error(
        "This command runs the model, which needs transformers, and that is not installed. "
        "Run `pip install 'transformers>=5.21'`."
    )
