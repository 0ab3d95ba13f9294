"""NVFP4Experts, the twin of NVFP4Linear for the experts of a mixture."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nvfp4_linear.backends import BACKENDS, Prepared, choose_expert_backend
from nvfp4_linear.backends.choice import announce
from nvfp4_linear.errors import KernelError, NVFP4Error
from nvfp4_linear.layer import QuantizedLayer, autocast
from nvfp4_linear.moe import Activation, Experts, stack, unstack
from nvfp4_linear.moe.op import apply_experts
from nvfp4_linear.moe.stack import join_rows, split_rows
from nvfp4_linear.quantize import quantize
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight, describe

_SWIGLU = Activation()


class _Projection(NamedTuple):
    name: str  # "up" or "down", with which its buffers' names begin
    parts: Sequence[str]  # the stored layers of an expert that it joins
    part_rows: int
    columns: int

    @property
    def buffers(self) -> list[str]:
        return [f"{self.name}_{kind}" for kind in STORED_NAMES]


class NVFP4Experts(QuantizedLayer):
    """y[m] = sum over t of weights[m, t] * expert[ids[m, t]](x[m]), with the experts frozen.

    An expert is down(activation(up(x))). The buffers hold all experts stacked, in the layout of
    `backend`. `state_dict()` holds them singly in the stored format, as `<expert>.<name>.weight`
    and so on, with `names` for gate (if gated), up and down. A new layer is all zeros.
    """

    _choose_backend = choose_expert_backend
    _packed_names = tuple(f"{name}_{kind}" for name in ("up", "down") for kind in STORED_NAMES)
    up_weight: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = _SWIGLU,
        names: Sequence[str] | None = None,
        backend: str = "auto",
        activations: str = "auto",
    ) -> None:
        super().__init__(backend, activations, dtype)
        names = names or ("gate_proj", "up_proj", "down_proj")[-1 - activation.parts :]
        if len(set(names)) != activation.parts + 1 or min(hidden_size, intermediate_size) < 1:
            raise NVFP4Error(
                f"The experts are {hidden_size} by {intermediate_size}, named {names}; expected "
                "positive sizes, and a name each for gate (if gated), up and down."
            )
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = activation
        self._projections = (
            _Projection("up", names[:-1], intermediate_size, hidden_size),
            _Projection("down", names[-1:], hidden_size, intermediate_size),
        )
        for name, parts, rows, _ in self._projections:
            zeros = torch.zeros(num_experts, len(parts) * rows, device=device, dtype=dtype)
            # accelerate takes every non-persistent buffer for a tensor.
            self.register_buffer(f"{name}_bias", zeros if bias else None, persistent=not bias)
        self._hold(
            zeros.device,
            lambda p, _: NVFP4Weight.zeros(len(p.parts) * p.part_rows, p.columns, device),
        )

    @classmethod
    def from_floats(
        cls,
        up: Tensor,
        down: Tensor,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        method: str = "search",
        *,
        activation: Activation = _SWIGLU,
        backend: str = "auto",
        activations: str = "auto",
    ) -> Self:
        """Quantize up [E, 2I, H] (gate rows first; [E, I, H] if ungated) and down [E, H, I]."""
        count, hidden_size, inner = down.shape if down.ndim == 3 else (0, 0, 0)
        shapes = (count, activation.parts * inner), (count, hidden_size)
        biases = tuple(bias.shape for bias in (up_bias, down_bias) if bias is not None)
        if up.shape != (*shapes[0], hidden_size) or biases not in ((), shapes):
            raise NVFP4Error(
                f"up is {describe(up)} and down {describe(down)}; expected "
                f"[E, {activation.parts} I, H] and [E, H, I], with a bias for each row of both "
                "or of neither."
            )
        settings: dict[str, Any] = {"backend": backend, "activations": activations}
        sizes = count, hidden_size, inner
        layer = cls(*sizes, False, "meta", up.dtype, activation=activation, **settings)
        floats = {"up": up, "down": down}
        layer._hold(
            up.device, lambda p, e: quantize(floats[p.name][e], method, name=f"{p.name}[{e}]")
        )
        for name, bias in ("up_bias", up_bias), ("down_bias", down_bias):
            if bias is not None:
                layer.register_buffer(name, bias.detach().to(up.device, copy=True), False)
        return layer

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x is [..., H], and ids and weights [..., top]. An id outside 0 to E - 1 adds nothing."""
        if x.ndim == 0 or ids.is_floating_point() or ids.shape[:-1] != x.shape[:-1]:
            raise NVFP4Error(
                f"The input is {describe(x)} and the expert ids {describe(ids)}; expected "
                f"[..., {self.hidden_size}], and integers [..., top] for the same tokens."
            )
        if forward_ad._current_level >= 0:
            raise NVFP4Error("NVFP4Experts has no forward-mode derivative; use reverse mode.")
        x = autocast(x)
        up, down = map(self._stacked, self._projections)
        held = up, self.up_bias, down, self.down_bias, self.intermediate_size, self.activation
        rows, row_ids, row_weights = (t[None].flatten(0, -2) for t in (x, ids, weights))
        routing = row_ids.int(), row_weights.float()
        try:
            y = apply_experts(rows, *routing, Experts(*held), self.backend, False, self.activations)
            return y.view(x.shape)
        except KernelError:  # the kernels of a dtype that the layer has not met before
            if not self._fall_back(x):
                raise
        return self.forward(x, ids, weights)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """up and down in float32, shaped as `from_floats` takes them."""
        up, down = (
            torch.stack([self._matrix(p, e).dequantize() for e in range(self.num_experts)])
            for p in self._projections
        )
        return up, down

    def widths(self) -> dict[str, int]:
        """The in_features of each stored layer, such as `0.gate_proj`."""
        layers = [(name, p.columns) for p in self._projections for name in p.parts]
        return {f"{e}.{name}": width for e in range(self.num_experts) for name, width in layers}

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, bias={self.up_bias is not None}, "
            f"backend={self.backend}"
        )

    def _stacked(self, projection: _Projection) -> Prepared:
        return Prepared(*(getattr(self, name) for name in projection.buffers))

    def _matrix(self, projection: _Projection, expert: int) -> NVFP4Weight:
        stacked = self._stacked(projection)
        return unstack(BACKENDS[self.backend], stacked, expert, projection.columns)

    def _hold(
        self,
        device: torch.device,
        matrix_of: Callable[[_Projection, int], NVFP4Weight],
        in_place: bool = False,
    ) -> None:
        """Take new matrices. In place, CUDA graphs that captured the layer stay valid."""
        choice = self._choose(device)
        if device.type != "meta":
            announce("NVFP4Experts", choice)
        stacks = [
            stack(
                choice.backend,
                self.num_experts,
                functools.partial(matrix_of, p),
                self.activations,
                len(p.parts) == 2,
            )
            for p in self._projections
        ]
        for projection, stacked in zip(self._projections, stacks, strict=True):
            for name, tensor in zip(projection.buffers, stacked, strict=True):
                if in_place and choice.backend.name == self.backend:
                    getattr(self, name).copy_(tensor)
                else:
                    self._register_packed(name, tensor, persistent=False)
        self.backend = choice.backend.name

    def _repack(self) -> None:
        self._hold(self.up_weight.device, self._matrix)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for expert in range(self.num_experts):
            for projection in self._projections:
                parts = split_rows(self._matrix(projection, expert), len(projection.parts))
                biases = getattr(self, f"{projection.name}_bias")
                for index, (name, part) in enumerate(zip(projection.parts, parts, strict=True)):
                    stored = part.to_stored()
                    if biases is not None:
                        stored["bias"] = biases[expert].split(projection.part_rows)[index]
                    for kind, tensor in stored.items():
                        destination[f"{prefix}{expert}.{name}.{kind}"] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load some or all of the stored tensors: shards of a checkpoint may split a layer."""
        own = self.state_dict(prefix=prefix)
        given = {key: tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        missing_keys += [key for key in own if key not in given]
        unexpected_keys += [k for k in given if k not in own and not k.endswith(".input_scale")]
        assign = local_metadata.get("assign_to_params_buffers", False)
        if own.keys().isdisjoint(given):
            return
        if self.up_weight.is_meta and not (assign and own.keys() <= given.keys()):
            error_msgs.append(
                f"The experts {prefix}* are on the meta device. Load all of their tensors with "
                "assign=True, or call to_empty() first."
            )
            return
        device = (given[next(k for k in own if k in given)] if assign else self.up_weight).device
        try:
            self._load_stored(own | given, prefix, device, in_place=not assign)
        except NVFP4Error as error:
            error_msgs.append(str(error))

    def _load_stored(
        self, stored: Mapping[str, Tensor], prefix: str, device: torch.device, in_place: bool
    ) -> None:
        def matrix_of(projection: _Projection, expert: int) -> NVFP4Weight:
            layers = (f"{prefix}{expert}.{name}." for name in projection.parts)
            return join_rows([_read(stored, layer, projection).to(device) for layer in layers])

        biases = {
            f"{p.name}_bias": _read_biases(stored, prefix, p, self.num_experts).to(device)
            for p in self._projections
            if self.up_bias is not None
        }
        self._hold(device, matrix_of, in_place)
        for name, bias in biases.items():
            setattr(self, name, getattr(self, name).copy_(bias) if in_place else bias)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the reference layout, which every release and device can read."""
        buffers = dict(self._buffers)
        for p in self._projections:
            matrix_of = functools.partial(self._matrix, p)
            stacked = stack(BACKENDS["reference"], self.num_experts, matrix_of)
            buffers.update(zip(p.buffers, stacked, strict=True))
        return super().__getstate__() | {"_buffers": buffers, "backend": "reference"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._repack()


def _read(stored: Mapping[str, Tensor], layer: str, projection: _Projection) -> NVFP4Weight:
    codes, scales, global_scale = (stored[layer + kind] for kind in STORED_NAMES)
    weight = NVFP4Weight.from_stored(codes, scales, global_scale, projection.columns, layer)
    if weight.out_features != projection.part_rows:
        raise NVFP4Error(
            f"{layer}weight has {weight.out_features} rows; expected {projection.part_rows}. "
            "Load the checkpoint of this model."
        )
    weight.check_padding(layer)
    return weight


def _read_biases(
    stored: Mapping[str, Tensor], prefix: str, projection: _Projection, count: int
) -> Tensor:
    keys = [f"{prefix}{expert}.{name}.bias" for expert in range(count) for name in projection.parts]
    for key in keys:
        if stored[key].shape != (projection.part_rows,) or not stored[key].is_floating_point():
            raise NVFP4Error(
                f"{key} is {describe(stored[key])}; expected {projection.part_rows} floats. "
                "Load the checkpoint of this model."
            )
    device = stored[keys[0]].device
    return torch.cat([stored[key].detach().to(device) for key in keys]).view(count, -1)
