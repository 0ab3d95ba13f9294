"""The Inductor pass that folds norms and activations into our linears.

nvfp4_linear/fusion.py states the steps, and each linear's backend says which it has. Whatever does
not match is left as it is.
"""

import inspect
import operator
import sys
from typing import Any

import torch
from torch import fx
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._subclasses.fake_tensor import unset_fake_temporarily
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationConfig, CompilationMode

from nvfp4_linear import fused_ops, ops
from nvfp4_linear.backends import BACKENDS, Prepared
from nvfp4_linear.fusion import Fusion, Step
from nvfp4_linear.moe import Activation
from nvfp4_tl.vllm import logger

_HOOK = "post_grad_custom_post_pass"
_KINDS = {"silu": "SwiGLU", "gelu_tanh": "GeGLU"}
_LINEARS = (ops.linear, fused_ops.fused_linear)
_UNFUSED: dict[str, Any] = {"steps": 0, "residual": None, "norm_weight": None, "squares": None}
_UNFUSED |= {"eps": 0.0, "kind": "silu"}
_aten, _CAST = torch.ops.aten, torch.ops.prims.convert_element_type
# What an activation decomposes into. All are smooth, so a few values tell one from any other.
_SMOOTH = {_aten.slice, _aten.add, _aten.mul, _aten.div, _aten.neg, _aten.exp, _aten.sigmoid}
_SMOOTH |= {_aten.tanh, _aten.silu, _aten.gelu, _CAST}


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
        return self.hash_source(inspect.getsource(sys.modules[__name__]), str(theirs))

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
    for node in graph.find_nodes(op="call_function", target=ops.linear):
        if match := _find_activation(node):
            result, kind = match
            if _takes(node, Step.ACTIVATE, kind):
                result.replace_all_uses_with(_add_step(node, Step.ACTIVATE, kind=kind)[0])
                fused.add(_KINDS[kind])
    graph.eliminate_dead_code()
    add_norm = torch.ops.vllm_ir.fused_add_rms_norm.default
    for node in graph.find_nodes(op="call_function", target=add_norm):
        if _fuse_norm(node):
            stable_topological_sort(graph)  # a linear may now need a later residual
            graph.eliminate_dead_code()
            fused.add("residual add and RMSNorm")
    return fused


def _fuse_norm(norm: fx.Node) -> bool:
    """Split it over the linears on either side, or give all of it to the one after."""
    x, residual, weight, eps, variance_size = _arguments(norm).values()
    results = {user.args[1]: user for user in norm.users}
    if weight is None or variance_size is not None or 0 not in results:
        return False
    after, *others = results[0].users
    inputs = [node.meta["val"] for node in (x, residual, weight)]
    if others or after.target not in _LINEARS or after.args[0] is not results[0]:
        return False
    if len({tensor.dtype for tensor in inputs}) > 1 or inputs[0].shape != inputs[1].shape:
        return False

    before = x.args[0] if x.target is operator.getitem and x.args[1] == 0 else x
    is_splittable = before.target in _LINEARS and len(x.users) == 1 and x is not residual
    if is_splittable and _takes(before, Step.ADD) and _takes(after, Step.NORMALIZE):
        x, new, squares = _add_step(before, Step.ADD, residual=residual, norm_weight=weight)
        _add_step(after, Step.NORMALIZE, x=x, squares=squares, eps=eps)
    elif _takes(after, Step.ADD_NORM):
        operands = {"x": x, "residual": residual, "norm_weight": weight, "eps": eps}
        _, new, _ = _add_step(after, Step.ADD_NORM, **operands)
    else:
        return False
    if 1 in results:
        results[1].replace_all_uses_with(new)
    return True


def _find_activation(linear: fx.Node) -> tuple[fx.Node, str] | None:
    """The node that is an activation of the linear's gate and up halves, and its kind.

    How PyTorch decomposes one changes between releases, so it is told by what it computes.
    """
    rows = _arguments(linear)["out_features"]
    with unset_fake_temporarily():
        probe = torch.linspace(-6, 6, 4 * rows, device="cpu").view(rows, 4).T
        values = {linear: probe}
        pending = set(linear.users)
        node = linear
        while pending:
            node = node.next
            if node not in pending:
                continue
            operation = getattr(node.target, "overloadpacket", None)
            if operation not in _SMOOTH or not values.keys() >= set(node.all_input_nodes):
                return None
            arguments, options = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = (
                arguments[0] if operation is _CAST else node.target(*arguments, **options)
            )
            pending.remove(node)
            if not pending and values[node].shape == (4, rows / 2):
                for kind in _KINDS:
                    if torch.allclose(values[node], Activation(kind).apply(probe), atol=1e-5):
                        return node, kind
            pending.update(node.users)
    return None


def _arguments(node: fx.Node) -> dict[str, Any]:
    return {
        it.name: node.args[at]
        if at < len(node.args)
        else node.kwargs.get(it.name, it.default_value)
        for at, it in enumerate(node.target._schema.arguments)
    }


def _takes(linear: fx.Node, step: Step, kind: str | None = None) -> bool:
    """Whether the backend can fuse `step` beside those that the linear has."""
    given = _UNFUSED | _arguments(linear)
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
    graph, given = linear.graph, _arguments(linear)
    given |= {name: given.get(name, value) for name, value in _UNFUSED.items()} | inputs
    given["steps"] |= step.value
    with graph.inserting_before(linear):
        call = graph.call_function(fused_ops.fused_linear, tuple(given.values()))
        results = [graph.call_function(operator.getitem, (call, at)) for at in range(3)]
    with given["x"].meta["val"].fake_mode:
        call.meta["val"] = call.target(*fx.map_arg(call.args, lambda node: node.meta["val"]))
    for result, value in zip(results, call.meta["val"], strict=True):
        result.meta["val"] = value
    for old in [linear] if linear.target is ops.linear else list(linear.users):
        old.replace_all_uses_with(results[0 if old is linear else old.args[1]])
    return results
