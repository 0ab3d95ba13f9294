"""Changes to a model's tensors that leave its function as it was."""

import hashlib
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Smoothing:
    """Each field is by a tensor's stored name, and on the CPU."""

    columns: dict[str, Tensor] = field(default_factory=dict)  # multiply a matrix's columns
    rows: dict[str, Tensor] = field(default_factory=dict)  # divide its rows
    vectors: dict[str, Tensor] = field(default_factory=dict)  # replace a norm's weight, or a bias

    def digest(self) -> str:
        digest = hashlib.sha256()
        for changes in self.columns, self.rows, self.vectors:
            for name, values in changes.items():
                digest.update(ascii((name, values.tolist())).encode())
        return digest.hexdigest()

    def apply(self, name: str, values: Tensor) -> Tensor:
        """A changed matrix comes as float32, to be rounded only once."""
        if name in self.columns:
            values = values.float() * self.columns[name]
        if name in self.rows:
            values = values.float() / self.rows[name].unsqueeze(1)
        return self.vectors.get(name, values)
