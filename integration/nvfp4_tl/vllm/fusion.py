"""The Inductor pass that folds norms and activations into our linears.

nvfp4_linear/fusion.py states the steps, and each linear's backend says which it has. Whatever does
not match is left as it is.
"""

import inspect
import operator
import sys
from typing import Any, cast

import torch
from torch import fx
from torch._inductor.pattern_matcher import stable_topological_sort

from nvfp4_linear import fused_ops, ops
from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.fusion import Fusion, Step
from nvfp4_linear.moe import Activation
from nvfp4_tl.vllm import logger, patterns
from nvfp4_tl.vllm_internals import (
    CompilationConfig,
    CompilationMode,
    InductorPass,
    get_pass_context,
)

_HOOK = "post_grad_custom_post_pass"
_UNFUSED: dict[str, Any] = {"steps": 0, "residual": None, "norm_weight": None, "squares": None}
_UNFUSED |= {"eps": 0.0, "kind": "silu"}


def install(config: CompilationConfig) -> None:
    """Add the pass after any that the user has set, and let Inductor's kernels launch early."""
    options = config.inductor_compile_config
    if not isinstance(options.get(_HOOK), FusionPass):
        options[_HOOK] = FusionPass(options.get(_HOOK), config.mode == CompilationMode.VLLM_COMPILE)
        options.setdefault("triton.enable_pdl", True)  # Inductor ignores it before Hopper


class FusionPass(InductorPass):
    def __init__(self, users_pass: InductorPass | None, has_ranges: bool) -> None:
        self.users_pass = users_pass
        self.has_ranges = has_ranges  # of token counts, each with its own graph
        self.logged: set[str] = set()

    def uuid(self) -> str:
        theirs = self.users_pass and self.users_pass.uuid()
        sources = map(inspect.getsource, (sys.modules[__name__], patterns))
        return self.hash_source(*sources, str(theirs))

    def __call__(self, graph: fx.Graph) -> None:
        if (theirs := self.users_pass) and (
            not self.has_ranges or theirs.is_applicable_for_range(get_pass_context().compile_range)
        ):
            theirs(graph)
        if (fused := fuse(graph)) - self.logged:  # vLLM compiles a model in several pieces
            self.logged |= fused
            logger.info("nvfp4_tl fuses into its linears: %s", ", ".join(sorted(self.logged)))


def fuse(graph: fx.Graph) -> set[str]:
    """Gives the names of what was fused."""
    fused = set()
    for linear in graph.find_nodes(op="call_function", target=ops.linear):
        if match := patterns.find_activation(linear):
            result, kind = match
            if _takes(linear, Step.ACTIVATE, kind):
                _replace(result, _add_step(linear, Step.ACTIVATE, kind=kind)[0])
                fused.add(patterns.GATED_NAMES[kind])
    graph.eliminate_dead_code()
    for norm in patterns.find_add_norms(graph):
        if _fuse_norm(norm):
            stable_topological_sort(graph)  # a linear may now need a later residual
            graph.eliminate_dead_code()
            fused.add("residual add and RMSNorm")
    return fused


def _fuse_norm(norm: patterns.AddNorm) -> bool:
    """Split it over the linears on either side, or give all of it to the one after."""
    before, after = norm.before, norm.after
    is_split = before and _takes(before, Step.ADD) and _takes(after, Step.NORMALIZE)
    if not is_split and not _takes(after, Step.ADD_NORM):
        return False
    operands = {"residual": _with_rank(norm.residual, 2), "norm_weight": norm.weight}
    if before and is_split:
        x, total, squares = _add_step(before, Step.ADD, **operands)
        _add_step(after, Step.NORMALIZE, x=x, squares=squares, eps=norm.eps)
    else:
        x = _with_rank(norm.x, 2)
        _, total, _ = _add_step(after, Step.ADD_NORM, x=x, eps=norm.eps, **operands)
    if norm.total:
        _replace(norm.total, total)
    return True


def _replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(_with_rank(new, old.meta["val"].ndim))


def _with_rank(node: fx.Node, rank: int) -> fx.Node:
    """The same rows, with as many leading ones as make `rank` dimensions."""
    if (value := node.meta["val"]).ndim == rank:
        return node
    shape = [1] * (rank - 2) + [-1, value.shape[-1]]
    with node.graph.inserting_after(node):
        view = node.graph.call_function(torch.ops.aten.reshape.default, (node, shape))
    view.meta["val"] = value.reshape(shape)
    return view


def _takes(linear: fx.Node, step: Step, kind: str | None = None) -> bool:
    """Whether the backend can fuse `step` beside those that the linear has."""
    given = _UNFUSED | patterns.arguments(linear)
    x, *prepared = (given[name].meta["val"] for name in ("x", *Prepared._fields))
    steps = Step(given["steps"]) | step
    fusion = Fusion(steps, activation=Activation(kind or given["kind"]))
    layer = Prepared(*prepared), given["out_features"], given["activations"]
    has_two_epilogues = (Step.ADD | Step.ACTIVATE) in steps
    return (
        x.ndim == 2
        and not has_two_epilogues
        and BACKENDS[given["backend"]].fuses(fusion, x, *layer)
    )


def _add_step(linear: fx.Node, step: Step, **inputs: Any) -> list[fx.Node]:
    """Replace a linear, fused or not, by one with `step` too. Gives that one's three results."""
    graph, given = linear.graph, patterns.arguments(linear)
    given |= {name: given.get(name, value) for name, value in _UNFUSED.items()} | inputs
    given["steps"] |= step.value
    with graph.inserting_before(linear):
        call = graph.call_function(fused_ops.fused_linear, tuple(given.values()))
        results = [graph.call_function(operator.getitem, (call, at)) for at in range(3)]
    with given["x"].meta["val"].fake_mode:
        call.meta["val"] = fused_ops.fused_linear(*fx.map_arg(call.args, lambda it: it.meta["val"]))
    for result, value in zip(results, call.meta["val"], strict=True):
        result.meta["val"] = value
    if linear.target is ops.linear:
        linear.replace_all_uses_with(results[0])
    else:
        for old in list(linear.users):
            old.replace_all_uses_with(results[cast(int, old.args[1])])
    return results
