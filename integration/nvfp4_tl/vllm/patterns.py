"""Find, in a post-grad FX graph, the steps that can be fused into our linears.

vLLM's own models pass [tokens, width] around. Those of its Transformers backend pass
[1, tokens, width] and reshape it around each linear, so the searches look through such reshapes.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from nvfp4_linear import fused_ops, ops
from nvfp4_linear.moe import Activation

GATED_NAMES = {"silu": "SwiGLU", "gelu_tanh": "GeGLU"}
_LINEARS = (ops.linear, fused_ops.fused_linear)
_aten, _CAST = torch.ops.aten, torch.ops.prims.convert_element_type
# What an activation decomposes into. All are smooth, so a few values tell one from any other.
_SMOOTH = {_aten.slice, _aten.add, _aten.mul, _aten.div, _aten.neg, _aten.exp, _aten.sigmoid}
_SMOOTH |= {_aten.tanh, _aten.silu, _aten.gelu, _CAST}
_PROBE_TOKENS = 4


class AddNorm(NamedTuple):
    """normed = RMSNorm(x + residual) x weight, whose one reader is the linear `after`."""

    x: fx.Node
    residual: fx.Node
    weight: fx.Node
    eps: float
    total: fx.Node | None  # x + residual, if anything reads it
    before: fx.Node | None  # the linear that gives x, to nothing else
    after: fx.Node


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((it.name for it in schema), node.args, strict=False)) | node.kwargs
    return {it.name: given.get(it.name, it.default_value) for it in schema}


def find_activation(linear: fx.Node) -> tuple[fx.Node, str] | None:
    """The node that is an activation of the linear's gate and up halves, and its kind.

    How PyTorch decomposes one changes between releases, so it is told by what it computes.
    """
    rows = arguments(linear)["out_features"]
    with unset_fake_temporarily():
        probe = torch.linspace(-6, 6, _PROBE_TOKENS * rows, device="cpu").view(rows, -1).T
        values, pending, node = {linear: probe}, set(linear.users), linear
        while pending:
            if (node := node.next) not in pending:
                continue
            if (value := _evaluate(node, values)) is None:
                return None
            values[node] = value
            pending.remove(node)
            if not pending and value.shape[-2:] == (_PROBE_TOKENS, rows / 2):
                for kind in GATED_NAMES:
                    if torch.allclose(value, Activation(kind).apply(probe), atol=1e-5):
                        return node, kind
            pending.update(node.users)
    return None


def _evaluate(node: fx.Node, values: dict[Any, torch.Tensor]) -> torch.Tensor | None:
    if _is_batching(node):
        return values[node.args[0]].reshape(_rows_shape(node))
    operation = getattr(node.target, "overloadpacket", None)
    if operation not in _SMOOTH or not values.keys() >= set(node.all_input_nodes):
        return None
    if operation is _CAST:
        return values[node.args[0]]
    positional, named = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*positional, **named)  # type: ignore[operator]


def find_add_norms(graph: fx.Graph) -> Iterator[AddNorm]:
    """Each is matched only when asked for, so the caller may rewrite the graph in between."""
    add_norm = torch.ops.vllm_ir.fused_add_rms_norm.default
    norm = torch.ops.vllm_ir.rms_norm.default
    for node in [node for node in graph.nodes if node.target in (add_norm, norm)]:
        *terms, weight, eps, variance_size = arguments(node).values()
        if node.target is add_norm:
            results = {user.args[1]: user for user in node.users}
            normed, total = results.get(0), results.get(1)
        elif (total := terms[0]).target is _aten.add.Tensor and arguments(total)["alpha"] == 1:
            normed, terms = node, list(total.args)
        else:
            continue
        after = normed and _only_linear_reading(normed)
        if after and variance_size is None and _are_alike(terms, weight):
            x, residual = sorted(terms, key=lambda term: _linear_giving(term) is None)
            yield AddNorm(x, residual, weight, eps, total, _linear_giving(x), after)


def _are_alike(terms: list[Any], weight: Any) -> bool:
    x, residual = terms
    if x is residual or not all(isinstance(it, fx.Node) for it in (x, residual, weight)):
        return False
    x, residual, weight = (node.meta["val"] for node in (x, residual, weight))
    return (
        _holds_rows(x)
        and _holds_rows(residual)
        and x.dtype == residual.dtype == weight.dtype
        and x.shape == residual.shape
        and weight.shape == x.shape[-1:]
    )


def _only_linear_reading(node: fx.Node) -> fx.Node | None:
    if len(node.users) != 1:
        return None
    (user,) = node.users
    if _is_batching(user):
        return _only_linear_reading(user)
    return user if user.target in _LINEARS and user.args[0] is node else None


def _linear_giving(node: Any) -> fx.Node | None:
    if len(node.users) != 1:
        return None
    if _is_batching(node):
        return _linear_giving(node.args[0])
    if node.target is operator.getitem and node.args[1] == 0:
        node = node.args[0]
    return node if node.target in _LINEARS else None


def _holds_rows(value: Any) -> bool:
    """Whether it is [tokens, width], but for leading ones."""
    is_matrix = isinstance(value, torch.Tensor) and value.ndim >= 2
    return is_matrix and all(isinstance(size, int) and size == 1 for size in value.shape[:-2])


def _is_batching(node: Any) -> bool:
    """Whether it only adds or drops leading ones."""
    if node.target is not _aten.reshape.default:
        return False
    old, new = node.args[0].meta["val"], node.meta["val"]
    return _holds_rows(old) and _holds_rows(new) and old.shape[-1] == new.shape[-1]


def _rows_shape(node: fx.Node) -> list[int]:
    *ones, _, width = node.meta["val"].shape
    return [*ones, -1, width]
