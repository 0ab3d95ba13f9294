"""What lies between an expert's projections, for each route's row. moe/activation.py defines it."""

import math
from typing import NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, PrimExpr, PrimFunc

from nvfp4_linear.backends.cuda.experts.grid import start_vector, vector_grid
from nvfp4_linear.backends.cuda.intrinsics import VECTOR, load_vector, store_vector
from nvfp4_linear.moe.activation import KINDS


class Form(NamedTuple):
    kind: PrimExpr
    gate_limit: PrimExpr
    up_limit: PrimExpr
    alpha: PrimExpr

    def is_kind(self, name: str) -> PrimExpr:
        return self.kind == KINDS.index(name)


def program(dtype: str, arch: str) -> PrimFunc:
    routes, sorted_rows, wide, columns = T.dynamic("routes, sorted_rows, wide, columns")

    @T.prim_func
    def nvfp4_activate(
        Projected: T.Tensor((sorted_rows, wide), dtype),  # twice as wide as Hidden if gated
        Rows: T.Tensor((routes,), T.int32),
        Hidden: T.Tensor((sorted_rows, columns), dtype),
        kind: T.int32,
        gate_limit: T.float32,
        up_limit: T.float32,
        alpha: T.float32,
        offset: T.float32,
    ) -> None:
        with vector_grid(routes, columns) as (route, run):
            column, form = start_vector(arch, run), Form(kind, gate_limit, up_limit, alpha)
            row = Rows[route]
            if row >= 0 and column < columns:
                gate = load_vector(Projected, row, column)
                up = load_vector(Projected, row, columns + column)
                activate_gate(form, gate)
                if wide > columns:
                    limit_up(form, up)
                    for i in T.unroll(VECTOR):
                        gate[i] *= up[i] + offset
                store_vector(gate, Hidden, row, column)

    return nvfp4_activate


@T.macro
def activate_gate(form: Form, gate: Buffer) -> None:
    if form.is_kind("situ"):
        for i in T.unroll(VECTOR):
            gate[i] = _softly_limited(gate[i], form.gate_limit) * T.sigmoid(form.alpha * gate[i])
    else:
        for i in T.unroll(VECTOR):
            gate[i] = _at_most(gate[i], form.gate_limit)
    if form.is_kind("silu"):
        for i in T.unroll(VECTOR):
            gate[i] *= T.sigmoid(form.alpha * gate[i])
    elif form.is_kind("gelu"):
        for i in T.unroll(VECTOR):
            gate[i] *= (1 + T.erf(gate[i] * math.sqrt(0.5))) / 2
    elif form.is_kind("gelu_tanh"):
        for i in T.unroll(VECTOR):
            cubic = gate[i] * (1 + 0.044715 * gate[i] * gate[i])
            gate[i] *= (1 + T.tanh(math.sqrt(2 / math.pi) * cubic)) / 2
    elif form.is_kind("relu2"):
        for i in T.unroll(VECTOR):
            gate[i] = T.Select(gate[i] < 0, 0.0, gate[i] * gate[i])


@T.macro
def limit_up(form: Form, up: Buffer) -> None:
    if form.is_kind("situ"):
        for i in T.unroll(VECTOR):
            up[i] = _softly_limited(up[i], form.up_limit)
    else:
        for i in T.unroll(VECTOR):
            up[i] = T.copysign(_at_most(T.abs(up[i]), form.up_limit), up[i])


def _at_most(value: PrimExpr, limit: PrimExpr) -> PrimExpr:
    return T.Select(value > limit, limit, value)  # `min` would swallow a NaN


def _softly_limited(value: PrimExpr, limit: PrimExpr) -> PrimExpr:
    return T.Select(T.isinf(limit), value, limit * T.tanh(value / limit))
