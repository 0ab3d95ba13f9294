"""Which of the checkpoint's layers each of vLLM's is loaded from, and so how it is stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nvfp4_linear.checkpoint.experts import NUMBERED, Layout, expert_of, split_stack
from nvfp4_linear.checkpoint.index import Index
from nvfp4_linear.checkpoint.names import layer_name
from nvfp4_linear.checkpoint.policy import Role, is_head_or_router, is_tower, linear_role
from nvfp4_linear.checkpoint.scheme import MXFP4, UNQUANTIZED, W4A4, W4A16, Scheme, Storage
from nvfp4_linear.errors import NVFP4Error
from nvfp4_tl.completeness import lacking

# For the models that fuse these without saying so in `packed_modules_mapping`.
_USUALLY_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "fused_wkv_wgate": ("wkv", "wgate"),
}
# Mistral's and DeepSeek's own names, which their models change without telling.
_SYNONYMS = {f"w{letter}": f"{letter}_proj" for letter in "qkvo"}
_SYNONYMS |= {number: leaf for leaf, number in NUMBERED.items()}


class Mixture(NamedTuple):
    """How the checkpoint holds one layer's routed experts."""

    name: str  # ends in "experts"
    scheme: Scheme
    is_numbered: bool = False  # gate, up and down are called w1, w3 and w2
    layouts: Mapping[str, Layout] = {}  # of its stacks, if it has any


class Origins:
    """Traces vLLM's names for layers back to the checkpoint's."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.exact = names  # by vLLM's name, as far as the model's mappers tell it
        self._alike = defaultdict(list)
        for name in names:
            self._alike[_gist(name)].append(name)

    def renamed(self, vllm_name: Callable[[str], str]) -> "Origins":
        return Origins({vllm_name(name): origin for name, origin in self.exact.items()})

    def nearest(self, name: str) -> str | None:
        """A model may add `model.`, or rename as it loads, but keeps a layer's block and leaf."""
        if name in self.exact:
            return self.exact[name]
        parts = set(name.split("."))
        likeness = {
            other: (len(parts & set(other.split("."))), -len(parts ^ set(other.split("."))))
            for other in self._alike.get(_gist(name), ())
        }
        best = [other for other, value in likeness.items() if value == max(likeness.values())]
        return self.exact[best[0]] if len(best) == 1 else None

    def namesakes(self, name: str) -> list[str]:
        """The layers with this leaf, in any block."""
        alike = (names for gist, names in self._alike.items() if gist[-2:] == _gist(name)[-2:])
        return [self.exact[other] for names in alike for other in names]


def _gist(name: str) -> tuple[object, ...]:
    leaf = name.rpartition(".")[2]
    blocks = re.findall(r"\b\d+\b", name.replace("midlayer", "0"))  # EAGLE3's one block
    return *blocks, _SYNONYMS.get(leaf, leaf), is_tower(name)


class Layers:
    """The config is asked only about layers that the headers do not show, as with dummy weights."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.claimed: set[str] = set()  # the layers that a quantized method of the model will load
        self.stored: set[str] = set()
        for name, spec in index.as_floats.items():
            singles = split_stack(name, spec, index.layouts) or [name]
            self.stored.update(layer_name(each) for each in singles if each.endswith(".weight"))
        self._experts: dict[str, list[str]] = defaultdict(list)
        linears: list[str] = []
        for layer in sorted(self.stored | index.description.named_layers()):
            (self._experts[expert.mixture] if (expert := expert_of(layer)) else linears).append(
                layer
            )
        self._linears = Origins({name: name for name in linears})
        self._mixtures = Origins({name: name for name in self._experts})

    def rename(self, vllm_name: Callable[[str], str]) -> None:
        def of_mixture(name: str) -> str:  # a mapper's patterns may end in a dot
            return vllm_name(f"{name}.0.down_proj").rsplit(".", 2)[0]

        self._linears = self._linears.renamed(vllm_name)
        self._mixtures = self._mixtures.renamed(of_mixture)

    def sources(self, prefix: str, packed_modules: Mapping[str, Sequence[str]]) -> list[str]:
        """The checkpoint's layers that are loaded into `prefix`: for `qkv_proj`, its q, k and v."""
        parent, dot, leaf = prefix.rpartition(".")
        leaves = packed_modules.get(leaf) or _USUALLY_FUSED.get(leaf, [leaf])
        parts = [parent + dot + part for part in leaves]
        for find in self._linears.exact.get, self._linears.nearest, self._float_namesake:
            for names in [prefix], parts:
                if any(origins := [find(name) for name in names]):
                    return [origin or name for origin, name in zip(origins, names, strict=True)]
        return parts if leaf in packed_modules else [prefix]

    def claim(self, sources: Sequence[str]) -> Scheme:
        """The scheme of layers that vLLM runs as one matrix, or as the experts of one mixture."""
        known = [layer for layer in sources if layer in self.stored] or sources
        examples = {self._scheme(layer): layer for layer in reversed(known)}
        # W4A4's weights are like W4A16's. At load, a spared part spares what it is fused with.
        if examples.keys() == {W4A16, W4A4 if self.index.is_nvfp4 else UNQUANTIZED}:
            del examples[W4A16]
        if len(examples) > 1:
            in_order = sorted(examples.items(), key=lambda item: known.index(item[1]))
            raise NVFP4Error(
                f"{', '.join(f'{layer} is {scheme}' for scheme, layer in in_order)}, but vLLM runs "
                "them together. Quantize the model again, treating them all alike."
            )
        scheme, layer = examples.popitem()
        if scheme == MXFP4:
            raise NVFP4Error(
                f"{layer} is MXFP4, which nvfp4_tl does not serve. If it belongs to a draft head, "
                "drop --speculative-config; otherwise run `weight_tools quantize` on the original."
            )
        if scheme.storage == Storage.NVFP4 and linear_role(layer) == Role.READ_DIRECTLY:
            raise NVFP4Error(
                f"{layer} is NVFP4, but vLLM's model reads its weight itself. Quantize the model "
                "again leaving it alone, or use `weight_tools convert --format bf16`."
            )
        self.claimed.update(sources if scheme != UNQUANTIZED else ())
        return scheme

    def mixture(self, prefix: str, first_leaf: str, count: int) -> Mixture:
        """The `count` experts that vLLM calls `prefix`. `first_leaf` is its name for a gate."""
        if (name := self._mixtures.nearest(prefix)) is None:
            # ERNIE 4.5 VL deals one mixture out to `text_experts` and `vision_experts`.
            whole = self._mixtures.nearest(re.sub(r"\w+_experts$", "experts", prefix))
            if whole and self.index.is_nvfp4:
                return Mixture(prefix, self.claim(self._experts[whole]))
            has_none = self.index.specs and self.index.is_nvfp4
            has_none = has_none and not any(map(expert_of, self.index.layers))
            return Mixture(
                prefix, UNQUANTIZED if has_none else self.claim([f"{prefix}.0.{first_leaf}"])
            )
        layers = self._experts[name]
        if missing := self._missing_experts(name, layers, count):
            raise lacking(missing)
        is_numbered = any(layer.endswith(".w2") for layer in layers)
        layouts = {parent: x for parent, x in self.index.layouts.items() if x.mixture == name}
        return Mixture(name, self.claim(layers), is_numbered, layouts)

    def _float_namesake(self, name: str) -> str | None:
        """For a layer whose block vLLM misnumbers, as in Zamba2, if all like it are floats."""
        namesakes = self._linears.namesakes(name) if self.index.is_nvfp4 else []
        is_plain = all(each in self.stored and each not in self.index.layers for each in namesakes)
        return namesakes[0] if namesakes and is_plain else None

    def _missing_experts(self, mixture: str, layers: Iterable[str], count: int) -> list[str]:
        """vLLM's own methods would leave their weights unset."""
        leaves = sorted({layer.rpartition(".")[2] for layer in layers if layer in self.stored})
        expected = (f"{mixture}.{expert}.{leaf}" for expert in range(count) for leaf in leaves)
        return [f"{layer}.weight" for layer in expected if layer not in self.stored]

    def _scheme(self, layer: str) -> Scheme:
        index = self.index
        if not index.is_nvfp4:  # it is quantized as it loads
            return W4A16 if linear_role(layer) == Role.LINEAR else UNQUANTIZED
        if layer in index.layers:
            return index.layers[layer].scheme
        # Configs often fail to list what they left alone: routers, towers and draft layers.
        is_plain_tower = index.specs and is_tower(layer) and not any(map(is_tower, index.layers))
        if layer in self.stored or is_head_or_router(layer) or is_plain_tower:
            return UNQUANTIZED
        return index.description.scheme(layer)
