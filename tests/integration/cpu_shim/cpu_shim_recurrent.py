"""Stand-ins for the kernels of Mamba-2, gated delta nets and short convolutions, token by token."""

import importlib
import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from cpu_shim_ops import op

torch.cpu._is_avx512_bf16_supported = lambda: False  # or vLLM packs convolutions for native code


def spans(starts):
    return enumerate(itertools.pairwise(starts.tolist()))


def per_head(groups, heads):
    return groups.float().repeat_interleave(heads // len(groups), dim=0)


@op
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, rows, starts, pad):
    assert x.ndim == 2, "one token for each request"
    past, rows = weight.shape[1] - 1, rows.flatten()
    window = torch.cat([states[rows, :, :past].to(x.dtype), x[:, :, None]], dim=2)
    states[rows, :, :past] = window[:, :, 1:].to(states.dtype)
    y = (window * weight).sum(dim=2) + (0 if bias is None else bias)
    return F.silu(y) if activation else y


def scan_step(state, x, dt, A, B, C, D):
    """`state` is [heads, width, size], and the other arguments broadcast against it or `x`."""
    B, C = (per_head(each, len(state))[:, None] for each in (B, C))
    state.copy_(state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B)
    return (state * C).sum(dim=-1) + x * D


@op
def mamba_chunk_scan_fwd_cpu(out, states, x, dt, A, B, C, D, z, starts):
    assert z is None
    A, D = A.view(-1, 1, 1), D.view(len(A), -1)
    for b, (start, end) in spans(starts):
        for t in range(start, end):
            out[t] = scan_step(states[b], x[t], dt[t, :, None], A, B[t], C[t], D)


@op
def selective_state_update_cpu(states, x, dt, A, B, C, D, z, bias, softplus, rows, to, _, out, *__):
    assert z is None and softplus and (to is None or to.equal(rows))
    for t, row in enumerate(rows.flatten().tolist()):
        out[t] = scan_step(states[row], x[t], F.softplus(dt[t] + bias), A, B[t], C[t], D)


@op
def fused_gdn_gating_cpu(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.sigmoid()[None]


@op
def chunk_gated_delta_rule_cpu(
    query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **kw
):
    out, heads = torch.empty_like(value), value.shape[2]
    for b, (start, end) in spans(cu_seqlens):
        state = initial_state[initial_state_indices[b]]  # [heads, key, value]
        for t in range(start, end):
            q, k = (per_head(each[0, t], heads)[:, :, None] for each in (query, key))
            q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
            state *= g[0, t].exp()[:, None, None]
            state += k * (beta[0, t, :, None] * (value[0, t] - (state * k).sum(dim=1)))[:, None]
            out[0, t] = (state * q).sum(dim=1) / q.shape[1] ** 0.5
    return out, initial_state


@op
def fused_sigmoid_gating_delta_rule_update_cpu(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **kw
):
    gates = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    states = initial_state_source, cu_seqlens, initial_state_indices
    return chunk_gated_delta_rule_cpu(q, k, v, *gates, *states)[0].transpose(0, 1)


# Last, since it binds the ops above. It insists on bfloat16, and the tests compute in float32.
gdn_attention = importlib.import_module("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention")
gdn_attention.torch = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
