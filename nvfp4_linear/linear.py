"""NVFP4Linear, the drop-in for nn.Linear."""

from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from nvfp4_linear import floats, ops
from nvfp4_linear.backends import BACKENDS, Prepared, choose_backend
from nvfp4_linear.backends.base import kernel_dtype
from nvfp4_linear.backends.choice import announce
from nvfp4_linear.errors import KernelError, NVFP4Error
from nvfp4_linear.format import pack_scale_words
from nvfp4_linear.layer import QuantizedLayer, autocast
from nvfp4_linear.quantize import quantize
from nvfp4_linear.weight import STORED_NAMES, NVFP4Weight

_SETTINGS = "backend", "activations", "requested_backend"


class _LinearInNameOnly(nn.Linear):
    """PEFT, for one, puts its adapters only on instances of `nn.Linear`."""

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def reset_parameters(self) -> None:
        raise NVFP4Error("A quantized layer is frozen, and cannot be initialised again.")


class NVFP4Linear(QuantizedLayer, _LinearInNameOnly):
    """y = x W^T + bias, with W frozen in NVFP4.

    The buffers hold W once, in the layout of `backend`, which follows the layer's device.
    `state_dict()` and pickles always hold the stored format. A new layer is all zeros.
    """

    _choose_backend = choose_backend
    _packed_names = STORED_NAMES
    weight: Tensor
    weight_scale: Tensor
    weight_scale_2: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
        activations: str = "auto",
    ) -> None:
        super().__init__(backend, activations, dtype)
        self.in_features = in_features
        self.out_features = out_features
        self._hold(NVFP4Weight.zeros(out_features, in_features, device))
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        method: str = "search",
        *,
        backend: str = "auto",
        activations: str = "auto",
    ) -> Self:
        """Quantize an nn.Linear or a Conv1D, and leave it as is. `method` is "search" or "rtn"."""
        if reason := cls.objection(linear):
            raise NVFP4Error(
                f"NVFP4Linear cannot stand in for this {type(linear).__name__}: {reason}. To "
                "quantize only its matrix, put that in a plain nn.Linear."
            )
        matrix, bias = floats.matrix_of(linear), cast(Tensor | None, linear.bias)
        settings = {"backend": backend, "activations": activations}
        layer = cls.from_weight(quantize(matrix, method), bias, dtype=matrix.dtype, **settings)
        floats.carry_over(linear, layer)
        return layer

    @classmethod
    def objection(cls, linear: nn.Module) -> str | None:
        """Why a layer made from `linear` would differ from it by more than rounding, if so."""
        if isinstance(linear, NVFP4Linear):
            return "it is already quantized"
        for name in floats.extras(linear) if floats.is_linear(linear) else ():
            if name in (*STORED_NAMES, *_SETTINGS) or hasattr(cls, name):
                return f"its {name} would hide NVFP4Linear's"
        return floats.difference(linear)

    @classmethod
    def from_packed(
        cls,
        weight: Tensor,
        weight_scale: Tensor,
        weight_scale_2: Tensor,
        bias: Tensor | None = None,
        in_features: int | None = None,
        *,
        backend: str = "auto",
        activations: str = "auto",
    ) -> Self:
        """Check and copy tensors in the stored format. Padded rows need their `in_features`."""
        stored = weight.clone(), weight_scale.clone(), weight_scale_2.clone()
        checked = NVFP4Weight.from_stored(*stored, in_features)
        checked.check_padding()
        return cls.from_weight(checked, bias, backend=backend, activations=activations)

    @classmethod
    def from_weight(
        cls,
        weight: NVFP4Weight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
        activations: str = "auto",
    ) -> Self:
        """Take over `weight`, and copy `bias`. `dtype` is what the input is likely to be."""
        shape = weight.in_features, weight.out_features
        layer = cls(*shape, bias=False, device="meta", backend=backend, activations=activations)
        layer._input_dtype = kernel_dtype(dtype if bias is None else bias.dtype)
        layer._hold(weight)
        if bias is not None:
            if bias.shape != (weight.out_features,) or not bias.is_floating_point():
                raise NVFP4Error(
                    f"bias is {bias.dtype} {list(bias.shape)}; expected {weight.out_features} "
                    "floats, one for each row of the weight."
                )
            copy = bias.detach().to(weight.codes.device, copy=True)
            layer.bias = nn.Parameter(copy, requires_grad=bias.requires_grad)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):  # torch.fx keeps the layer whole, as it does an nn.Linear
            tracer: Any = input.tracer
            if tracer.root is self:
                raise NVFP4Error("torch.fx cannot trace a lone layer; put it in an nn.Sequential.")
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        if input.layout is not torch.strided or input.is_nested:
            return self._forward_irregular(input)
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise NVFP4Error(
                f"The input has shape {list(input.shape)}; its last size must be "
                f"in_features={self.in_features}."
            )
        input = autocast(input)
        held, parameters = self._buffers, self._parameters  # nn.Module's lookup takes 1 µs each
        prepared = held["weight"], held["weight_scale"], held["weight_scale_2"]
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if (backend := self.backend) == "reference" and self._is_visiting():
            backend, prepared = self._for_one_call(input)
        linear = ops.choose_linear(input, prepared[0], bias)
        try:
            return linear(
                input, *prepared, bias, self.out_features, backend, False, self.activations
            )
        except KernelError:  # the kernels of a dtype that the layer has not met before
            if not self._fall_back(input):
                raise
        return self.forward(input)

    def dequantize(self) -> Tensor:
        """The weight as float32 [out_features, in_features]."""
        return self._restore().dequantize()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, backend={self.backend}"
        )

    def _forward_irregular(self, x: Any) -> Tensor:
        """For a sparse or a nested tensor."""
        if not x.is_nested:
            return self.forward(x.to_dense())
        if x.layout is torch.jagged and x._ragged_idx == 1:
            y = self.forward(x.values())
            return torch.nested.nested_tensor_from_jagged(y, x.offsets(), x.lengths())
        return torch.nested.as_nested_tensor([*map(self.forward, x.unbind())], layout=x.layout)

    def _is_visiting(self) -> bool:
        """Offloading brings the tensors to a GPU without `.to()`, and so in the CPU's layout."""
        return self._placed_on != "cuda" and self.weight.is_cuda

    def _for_one_call(self, x: Tensor) -> tuple[str, Prepared]:
        """The buffers stay as they are, because whatever brought them will take them back."""
        self._input_dtype = kernel_dtype(x.dtype)
        backend = self._choose(self.weight.device).backend
        return backend.name, backend.prepare_for(self._restore(), self.activations)

    def _hold(self, weight: NVFP4Weight, in_place: bool = False) -> None:
        """Make `weight` the layer's. In place, CUDA graphs that captured the layer stay valid."""
        device = weight.codes.device
        choice = self._choose(device)
        if device.type != "meta":
            announce("NVFP4Linear", choice)
        prepared = choice.backend.prepare_for(weight, self.activations)
        if choice.backend.name == "reference":
            # accelerate fills buffers from state_dict(), so the shapes must agree. DDP cannot
            # broadcast uint32.
            words = pack_scale_words(prepared.weight_scale).view(torch.int32)
            prepared = prepared._replace(weight_scale=words)
        for name, tensor in zip(STORED_NAMES, prepared, strict=True):
            if in_place and getattr(self, name).shape == tensor.shape:
                getattr(self, name).copy_(tensor)
            else:
                self._register_packed(name, tensor.clone() if in_place else tensor, persistent=True)
        self.backend, self._placed_on = choice.backend.name, device.type

    def _restore(self) -> NVFP4Weight:
        prepared = Prepared(self.weight, self.weight_scale, self.weight_scale_2)
        return BACKENDS[self.backend].restore(prepared, self.out_features, self.in_features)

    def _repack(self) -> None:
        self._hold(self._restore())

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._restore().to_stored().items():
            destination[prefix + name] = tensor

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
        given = {
            name: state_dict[prefix + name] for name in STORED_NAMES if prefix + name in state_dict
        }
        if given:
            try:
                self._load_stored(
                    given, prefix, local_metadata.get("assign_to_params_buffers", False)
                )
            except NVFP4Error as error:
                error_msgs.append(str(error))
                return
        # nn.Module loads the bias and reports on the keys; our buffers it loads onto themselves.
        state_dict = state_dict | {prefix + name: getattr(self, name) for name in given}
        state_dict.pop(prefix + "input_scale", None)  # optional; tokens get their own scales
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_stored(self, given: dict[str, Tensor], prefix: str, assign: bool) -> None:
        """Load some or all of the stored tensors: shards of a checkpoint may split a layer."""
        if self.weight.is_meta and not (assign and len(given) == len(STORED_NAMES)):
            raise NVFP4Error(
                f"{prefix}weight is on the meta device. Load all of {', '.join(STORED_NAMES)} "
                "with assign=True, or call to_empty() first."
            )
        stored = given if len(given) == len(STORED_NAMES) else self._restore().to_stored() | given
        codes, scales, global_scale = (stored[name] for name in STORED_NAMES)
        weight = NVFP4Weight.from_stored(codes, scales, global_scale, self.in_features, prefix)
        if weight.out_features != self.out_features:
            raise NVFP4Error(
                f"{prefix}weight has {weight.out_features} rows, but the layer has "
                f"out_features={self.out_features}. Load the checkpoint of this model."
            )
        weight.check_padding(prefix)
        self._hold(weight if assign else weight.to(self.weight.device), in_place=not assign)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the reference layout, which every release and device can read."""
        held = BACKENDS["reference"].prepare(self._restore())._asdict()
        return super().__getstate__() | {"_buffers": self._buffers | held, "backend": "reference"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_input_dtype": kernel_dtype(None)} | state)
        self._repack()
