"""Tensors that pass through unquantized: checked for damage, and copied."""

from collections.abc import Iterator

from torch import Tensor

from nvfp4_linear.errors import NVFP4Error
from weight_tools.folder.header import Spec
from weight_tools.folder.job import Step, Write
from weight_tools.folder.reader import Reader


def check_values(name: str, spec: Spec, values: Tensor) -> Tensor:
    """Give `values` back, unless they are damaged. Masks and clipping limits may be infinite."""
    if not values.is_floating_point() or values.numel() == 0:
        return values
    wide = values.float() if values.itemsize == 1 else values
    is_weight = name.endswith(("weight", ".bias")) or len(spec.shape) > 1
    for extreme in wide.aminmax():  # NaN spreads to both
        if extreme.isnan() or (is_weight and extreme.isinf()):
            raise NVFP4Error(
                f"{name} holds {extreme.item()}; expected finite weights. "
                "The model is damaged: fetch or export it again."
            )
    return values


def checked_pieces(reader: Reader, name: str) -> Iterator[Tensor]:
    return (check_values(name, reader.specs[name], piece) for piece in reader.read_pieces(name))


def copy_step(name: str, spec: Spec) -> Step:
    """Copy a tensor, in the type of `spec`."""

    def run(reader: Reader, write: Write) -> None:
        for piece in checked_pieces(reader, name):
            write(name, piece.to(spec.dtype))

    return Step({name: spec}, run)
