"""Every way to store the experts of a mixture, and how each maps onto single experts.

A single expert's layers are `<mixture>.<number>.<leaf>`, each [out, in]. A stack holds a layer of
every expert in one tensor, with gate and up apart or together:

    gate, up [E, I, H]   gate_up [E, 2I, H]   down [E, H, I]       or all transposed

Shapes tell which. They cannot tell whether gate and up alternate, so that goes by model type.
A stack's bias and scales are stacked likewise, or are one number for all experts. A single expert's
quantized gate_up counts as a stack without the first axis.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor

from nvfp4_linear.checkpoint.headers import Spec
from nvfp4_linear.checkpoint.settings import model_type, setting
from nvfp4_linear.errors import NVFP4Error

MOST_STACKED = 2_000_000  # tensors of single experts, in all of a model's stacks
GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
NUMBERED = {GATE: "w1", UP: "w3", DOWN: "w2"}  # what some families call them
GATE_UP = "gate_up_proj", "w13"  # the usual names of the two in one tensor
_UNNUMBERED = {number: leaf for leaf, number in NUMBERED.items()}
_LEAVES = {  # of the single layers that each stack holds
    **{leaf: (leaf,) for leaf in (*NUMBERED, *NUMBERED.values())},
    "gate_up_proj": (GATE, UP),
    "w13": ("w1", "w3"),
    "input_linear": (GATE, UP),
    "output_linear": (DOWN,),
}
_WHOLE_EXPERTS = {GATE, UP, DOWN}, {"w1", "w3", "w2"}, {UP, DOWN}
_SINGLE = re.compile(r"(.*\.experts)\.(\d+)\.([^.]+)")
_STACK = re.compile(rf"(.+)\.({'|'.join(_LEAVES)})(?:(?:_weight\.|[._])(\w+))?")
_HOLDER = re.compile(r"(\.(experts|routed_experts|switch_mlp))*$")  # of stacks
_WEIGHTS = ("weight", "weight_packed", "blocks")


class _Family(NamedTuple):
    """How models of some types store their experts, and so what transformers loads."""

    stacks: tuple[str, ...] = ()  # none if experts are single
    ending: str = ""  # of a stack's name. ".weight" makes it a module, of the block and not experts
    transposed: bool = False
    interleaved: tuple[str, ...] = ()  # the stacks in which gate and up alternate
    numbered: bool = False  # single experts' layers have the NUMBERED names
    has_linears: bool = False  # _LINEARS may hold its experts; in JetMoE, they hold attention's


_FUSED, _LINEARS = ("gate_up_proj", DOWN), ("input_linear", "output_linear")
_FAMILIES = {  # by the starts of model types, of which the longest that fits counts
    "deepseek_v4 kimi_linear lfm2_moe minimax mixtral phimoe": _Family(numbered=True),
    "diffusion_gemma gemma4 hy_v4 lara_mini minimax_m3_vl_text mistral4 mistral_large4 muse_spark "
    "qwen3_5_moe qwen4_exp zaya": _Family(_FUSED),
    "ergo llama4 qwen3_vl_moe": _Family(_FUSED, transposed=True),
    "gpt_oss": _Family(_FUSED, transposed=True, interleaved=GATE_UP),
    "granitemoe": _Family(_LINEARS, ending=".weight", has_linears=True),
    "granitemoe_swa": _Family(_FUSED, has_linears=True),
    "inkling": _Family(("w13", "w2"), ending="_weight", interleaved=("w13",)),
    "inkling_text": _Family(_FUSED, interleaved=("w13",)),
    "step3 step5": _Family((GATE, UP, DOWN), ending=".weight"),
}
_BY_START = {start: family for starts, family in _FAMILIES.items() for start in starts.split()}


class Expert(NamedTuple):
    """A layer of a single expert."""

    mixture: str  # ends in "experts"
    number: int
    leaf: str


class View(NamedTuple):
    """A tensor of one layer, as a part of a stored tensor."""

    tensor: str
    expert: int | None = None
    transposed: bool = False
    rows: slice | None = None

    def cut(self, stored: Tensor) -> Tensor:
        """From the tensor, or from the expert's share of it; the memory is shared."""
        upright = stored.T if self.transposed else stored
        return upright if self.rows is None else upright[self.rows]

    def spec(self, stored: Spec) -> Spec:
        shape = stored.shape if self.expert is None else stored.shape[1:]
        shape = shape[::-1] if self.transposed else shape
        if self.rows is not None:
            shape = len(range(shape[0])[self.rows]), *shape[1:]
        return Spec(stored.dtype, shape)


class Layout(NamedTuple):
    """How the stacks of one mixture lie."""

    mixture: str
    numbers: range  # of its experts
    transposed: bool
    interleaved: tuple[str, ...]
    numbered: bool  # stacks called w1, w3, w13 and w2 give single layers of those names
    is_quantized: bool = False

    @classmethod
    def usual(cls, kind: str, mixture: str, experts: int) -> Self:
        """As models of this type are released."""
        family = _family(kind)
        return cls(mixture, range(experts), family.transposed, family.interleaved, family.numbered)


def expert_of(layer: str) -> Expert | None:
    match = _SINGLE.fullmatch(layer)
    return match and Expert(match[1], int(match[2]), match[3])


def released_name(config: Mapping[str, Any], layer: str) -> str:
    """llm-compressor renames the experts' w1, w3 and w2, and transformers then misses them."""
    expert = expert_of(layer)
    if expert and expert.leaf in NUMBERED and _saved_family(config).numbered:
        return layer.removesuffix(expert.leaf) + NUMBERED[expert.leaf]
    return layer


def find_layouts(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Layout]:
    """For each module that holds stacks, their layout, if it is certain."""
    stacks: dict[str, dict[str, str]] = defaultdict(dict)
    layouts = {}
    for name, spec in specs.items():
        is_stack = len(spec.shape) > 2
        if (is_stack or spec.is_narrow) and (match := _STACK.fullmatch(name)):
            parent, stack, kind = match.groups("weight")
            if kind not in _WEIGHTS:
                continue
            if is_stack and _holds_experts(model_type(config), parent, stack, spec):
                stacks[parent][stack] = name
            elif len(_LEAVES[stack]) > 1 and (expert := expert_of(f"{parent}.{stack}")):
                number = range(expert.number, expert.number + 1)
                usual = Layout.usual(model_type(config), expert.mixture, 1)
                layouts[parent] = usual._replace(numbers=number, is_quantized=True)
    for parent, names in stacks.items():
        if (transposed := _is_transposed(config, parent, names, specs)) is not None:
            mixture = _HOLDER.sub(".experts", parent, count=1)
            count = max(specs[name].shape[0] for name in names.values())
            usual = Layout.usual(model_type(config), mixture, count)
            is_quantized = any(specs[name].is_narrow for name in names.values())
            # A model's own code may need the names of its floats, unless its family's are known.
            keeps_names = not (is_quantized or _family(model_type(config)).stacks)
            layouts[parent] = usual._replace(
                transposed=transposed,
                numbered=usual.numbered or keeps_names,
                is_quantized=is_quantized,
            )
    _refuse_countless(layouts, specs)
    return layouts


def split_stack(name: str, spec: Spec, layouts: Mapping[str, Layout]) -> dict[str, View]:
    """The single experts' tensors that lie in a stored tensor. None do, if it is no stack."""
    if not (match := _STACK.fullmatch(name)) or not (layout := layouts.get(match[1])):
        return {}
    parent, stack, kind = match.groups("weight")
    leaves, is_single = _leaves(stack, layout.numbered), bool(expert_of(f"{parent}.{stack}"))
    if is_single and len(leaves) == 1:
        return {}
    is_stacked = not is_single and spec.shape[:1] == (len(layout.numbers),)
    transposed = layout.transposed and is_stacked and len(spec.shape) == 3
    shape = View(name, 0 if is_stacked else None, transposed).spec(spec).shape
    rows = shape[0] if shape and (is_stacked or is_single) else 1
    views = {}
    for part, leaf in enumerate(leaves):
        side_by_side = slice(part * rows // len(leaves), (part + 1) * rows // len(leaves))
        span = slice(part, None, len(leaves)) if stack in layout.interleaved else side_by_side
        for expert in layout.numbers:
            view = View(
                name, expert if is_stacked else None, transposed, span if rows > 1 else None
            )
            views[f"{layout.mixture}.{expert}.{leaf}.{kind}"] = view
    return views


def split_experts(config: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, View]:
    """The single experts' tensors, for all stacks whose layout is certain."""
    layouts = find_layouts(config, specs)
    stacks = (split_stack(name, spec, layouts) for name, spec in specs.items())
    return {name: view for views in stacks for name, view in views.items()}


def stacked_specs(config: Mapping[str, Any], singles: Mapping[str, Spec]) -> dict[str, Spec]:
    """The tensors that single experts must become again, in a family that needs them stacked."""
    family, stacked = _saved_family(config), {}
    experts = filter(None, (expert_of(name.removesuffix(".weight")) for name in singles))
    counts = {mixture: number + 1 for mixture, number, _ in sorted(experts)}
    for mixture, count in counts.items():
        parent = mixture.removesuffix(".experts") if family.ending == ".weight" else mixture
        is_gateless = family.stacks == _FUSED and f"{mixture}.0.{GATE}.weight" not in singles
        for stack in (UP, DOWN) if is_gateless else family.stacks:
            leaves = _leaves(stack, family.numbered)
            for tensor, ending in ("weight", family.ending), ("bias", "_bias"):
                if spec := singles.get(f"{mixture}.0.{leaves[0]}.{tensor}"):
                    shape = spec.shape[0] * len(leaves), *spec.shape[1:]
                    shape = shape[::-1] if family.transposed else shape
                    stacked[f"{parent}.{stack}{ending}"] = Spec(spec.dtype, (count, *shape))
    return stacked


def _leaves(stack: str, numbered: bool) -> tuple[str, ...]:
    return tuple(leaf if numbered else _UNNUMBERED.get(leaf, leaf) for leaf in _LEAVES[stack])


def _family(*kinds: str) -> _Family:
    """Of the first of these model types that has one."""
    starts = (max(filter(kind.startswith, _BY_START), key=len, default="") for kind in kinds)
    return next((_BY_START[start] for start in starts if start), _Family())


def _saved_family(config: Mapping[str, Any]) -> _Family:
    """A multimodal model may store experts otherwise than its language model does alone."""
    return _family(str(config.get("model_type")), model_type(config))


def _refuse_countless(layouts: Mapping[str, Layout], names: Iterable[str]) -> None:
    """A header of a few bytes can ask for any number of views."""
    stacks = filter(None, map(_STACK.fullmatch, names if layouts else ()))
    counts = {stack[0]: len(layouts[stack[1]].numbers) for stack in stacks if stack[1] in layouts}
    if (total := sum(counts.values())) > MOST_STACKED:
        raise NVFP4Error(
            f"{max(counts, key=counts.__getitem__)} and the other stacks of experts hold {total:,} "
            f"tensors, above the limit of {MOST_STACKED:,}. Fetch the model again."
        )


def _holds_experts(kind: str, parent: str, stack: str, spec: Spec) -> bool:
    """A convolution is 3-D too, and may have a stack's name, but is never quantized."""
    if stack in _LINEARS:
        return _family(kind).has_linears
    is_runnable = not kind.startswith("inkling2")  # no kernel of ours has its activation
    return spec.is_narrow or (is_runnable and parent.endswith((".experts", ".moe")))


def _is_transposed(
    config: Mapping[str, Any], parent: str, names: Mapping[str, str], specs: Mapping[str, Spec]
) -> bool | None:
    """None if the shapes and the model's type leave any doubt. `names` has each stack's weight."""
    may_be = _family(model_type(config)).transposed
    shapes = {_LEAVES[stack]: specs[name].shape for stack, name in names.items()}
    stack, name = min(names.items())
    if not specs[name].dtype.is_floating_point:  # packed codes have as many rows as their scales
        scales = (specs.get(f"{parent}.{stack}{dot}weight_scale") for dot in "._")
        is_upright = any(spec and spec.shape[:2] == specs[name].shape[:2] for spec in scales)
        return may_be and len(specs[name].shape) == 3 and not is_upright

    if {leaf for leaves in shapes for leaf in leaves} not in _WHOLE_EXPERTS:
        return None
    count, rows, columns, *_ = shapes.pop((DOWN,), None) or shapes.pop(("w2",))
    if may_be and all(shape == (count, columns, len(n) * rows) for n, shape in shapes.items()):
        return True
    if any(shape != (count, len(n) * columns, rows) for n, shape in shapes.items()):
        return None
    if any(len(leaves) > 1 for leaves in shapes):
        return False
    # Without gate and up in one tensor, transposed stacks would fit together just as well.
    is_linear = name.endswith(".weight")  # which is [out, in], even when square
    is_upright = rows == setting(config, "hidden_size") and (is_linear or rows != columns)
    return False if is_upright else None
