"""Plain-PyTorch stand-ins for the native ops that vLLM's standalone CPU runner calls."""

from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import _cpu_ops, _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.attention.backends import cpu_attn


def to_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.gelu_quick = torch.ops._C.gelu_new = None  # looked up, and never called on a CPU
torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, group: out.copy_(to_fp8(x, scale))
RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
cpu_attn._get_attn_isa = lambda *args, **kwargs: "vec16"  # the stand-ins take any head and cache
cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(  # so FP8 needs no AVX-512
    lambda cls, dtype: (
        dtype in (None, "auto", "bfloat16", "float16", *cls.supported_kv_cache_dtypes)
    )
)
# vLLM allows experts without a gate only on GPUs, for want of a CPU kernel of its own.
moe_config.current_platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)


def op(fn):
    """Replace the native op of the same name."""
    assert hasattr(_cpu_ops, fn.__name__), fn.__name__
    setattr(_cpu_ops, fn.__name__, fn)
    return fn


def reqs(idx, qsl):
    """For each request: its place in the batch, its state's row, and its tokens' start and end."""
    q = qsl.tolist()
    return [(b, r, q[b], q[b + 1]) for b, r in enumerate(idx.tolist())]


@op
def gather_block_table_cpu(table, out, idx, num_blocks, num_rows):
    for b, r in enumerate(idx.tolist()):
        n = int(num_blocks[r])
        out[b, :n] = table[r, :n]


@op
def compute_slot_mapping_cpu(table, slots, idx, qsl, pos, bs, enabled, pad):
    slots.fill_(pad)
    for _, r, s, e in reqs(idx, qsl) if enabled else ():
        slots[s:e] = table[r, pos[s:e] // bs].long() * bs + pos[s:e] % bs


@op
def prepare_prefill_inputs_cpu(ids, nxt, idx, qsl, all_ids, prefill_len, computed):
    for _, r, s, e in reqs(idx, qsl):
        c, n = int(computed[r]), int(prefill_len[r])
        if c < n:
            ids[s:e] = all_ids[r, c : c + e - s]
            nxt[..., r] = all_ids[r, c + e - s] if c + e - s < n else 0


@op
def prepare_pos_seq_lens_cpu(idx, qsl, computed, pos, seq_lens):
    seq_lens.zero_()
    for b, r, s, e in reqs(idx, qsl):
        c = int(computed[r])
        seq_lens[b] = c + e - s
        pos[s:e] = torch.arange(c, c + e - s)


@op
def prepare_mrope_positions_cpu(pos, prefill_pos, delta, idx, qsl, prefill_len, computed):
    for _, r, s, e in reqs(idx, qsl):
        c, own = int(computed[r]), prefill_pos[r * len(pos) : (r + 1) * len(pos)]
        is_prefill = c < prefill_len[r]
        pos[:, s:e] = own[:, c : c + e - s] if is_prefill else torch.arange(c, c + e - s) + delta[r]


@op
def combine_sampled_and_draft_tokens_cpu(
    ids, idx, last, qsl, seq_lens, prefill_len, draft, cu, n, new
):
    assert n == len(idx) and new == 1, "no speculative decoding"
    for b, r, _, e in reqs(idx, qsl):
        if seq_lens[b] > prefill_len[r]:
            ids[e - 1] = int(last[r])
    return qsl[1 : n + 1].long() - 1


@op
def post_update_cpu(
    idx, computed, last, counts, sampled, n_sampled, n_rejected, qsl, all_ids, total
):
    for b, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for t in sampled[b, : int(n_sampled[b])].tolist():
            last[r] = t
            all_ids[r, int(total[r])] = t
            total[r] += 1
            if counts is not None:
                counts[r, t] += 1
        computed[r] += (0 if qsl is None else int(qsl[b + 1] - qsl[b])) - int(n_rejected[b])


@op
def get_prompt_logprobs_token_ids_cpu(n, qsl, idx, computed, all_ids):
    out = torch.zeros(n, dtype=torch.int64)
    for _, r, s, e in reqs(idx, qsl):
        t = all_ids[r, int(computed[r]) + 1 :][: e - s]
        out[s : s + len(t)] = t
    return out


@op
def gumbel_sample_cpu(logits, idx, temperature, seeds, pos, apply_temperature, drafting, fp64):
    out = logits.argmax(-1)
    for b, r in enumerate(idx.tolist()):
        if r >= 0 and (t := float(temperature[r])) > 0:
            g = torch.Generator().manual_seed(hash((int(seeds[r]), int(pos[b]))) % 2**63)
            p = (logits[b].float() / (t if apply_temperature else 1)).softmax(-1)
            out[b] = torch.multinomial(p, 1, generator=g)
    return out


@op
def cpu_topk_sampling(logits, k):
    for row, n in zip(logits, k.tolist(), strict=True):
        row[row < row.topk(min(n, len(row))).values[-1]] = -torch.inf


@op
def cpu_topp_sampling(logits, p):
    probs, order = logits.softmax(-1).sort(-1, descending=True)
    drop = probs.cumsum(-1) - probs >= p[:, None]
    logits.masked_fill_(drop.scatter(1, order, drop), -torch.inf)


@op
def cpu_attn_get_scheduler_metadata(**kw):
    return None


def to_cache(x, cache, scale):
    """An FP8 cache holds E4M3 bytes, to be multiplied by `scale`."""
    return x if cache.itemsize > 1 else to_fp8(x, scale).view(cache.dtype)


def from_cache(x, scale):
    return x.float() if x.itemsize > 1 else x.view(torch.float8_e4m3fn).float() * scale


@op
def cpu_attn_reshape_and_cache(key, value, kc, vc, slots, isa, k_scale, v_scale, **kw):
    keep = (slots >= 0).nonzero()[:, 0]
    s, bs = slots[keep], kc.shape[2]
    kc[s // bs, :, s % bs] = to_cache(key[keep], kc, k_scale)
    vc[s // bs, :, s % bs] = to_cache(value[keep], vc, v_scale)


@op
def cpu_attention_with_kv_cache(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    k_scale,
    v_scale,
    **kw,
):
    assert causal
    q, bs = query_start_loc.tolist(), key_cache.shape[2]
    for b, (s, e, n) in enumerate(zip(q, q[1:], seq_lens.tolist(), strict=False)):
        if s == e:
            continue
        blocks = block_table[b, : -(-n // bs)].long()
        k, v = (
            from_cache(c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n], c_scale)
            for c, c_scale in ((key_cache, k_scale), (value_cache, v_scale))
        )
        dist = torch.arange(n - (e - s), n)[:, None] - torch.arange(n)
        mask = (dist >= 0) & (dist < (sliding_window if sliding_window > 0 else n))
        k, v = (t[0].repeat_interleave(query.shape[1] // t.shape[1], dim=0) for t in (k, v))
        scores = query[s:e].transpose(0, 1).float() @ k.mT * scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if alibi_slopes is not None:
            scores -= alibi_slopes.view(-1, 1, 1) * dist
        scores = scores.masked_fill(~mask, -torch.inf)
        if s_aux is not None:  # a head's sink is a key with that score, and a value of 0
            scores = torch.cat([scores, s_aux.float().view(-1, 1, 1).expand(-1, e - s, 1)], dim=2)
        output[s:e] = (scores.softmax(-1)[:, :, :n] @ v).transpose(0, 1)


@op
def apply_logit_bias_cpu(
    logits, idx, pos, n_allow, allow, n_bias, bias_ids, bias, min_lens, n_stop, restore, stop, check
):
    for row, r, p in zip(logits, idx.tolist(), pos.tolist(), strict=False):
        if n_allow[r]:
            ids = allow[r, : n_allow[r]].long()
            row.copy_(torch.full_like(row, -torch.inf).index_copy_(0, ids, row[ids]))
        row[bias_ids[r, : n_bias[r]].long()] += bias[r, : n_bias[r]]
        if p + 1 < min_lens[r]:
            row[stop[r, : n_stop[r]].long()] = -torch.inf


@op
def cpu_prepack_moe_weight(weight, isa):
    return weight


@op
def cpu_fused_moe(out, x, w13, w2, w13_bias, w2_bias, weights, ids, act, isa, skip_weighted=False):
    assert w13_bias is None and w2_bias is None
    activation = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
    gate, up = (x @ w13.mT).chunk(2, dim=-1)
    y = ((activation[act](gate) * up) @ w2.mT)[ids, torch.arange(len(x))[:, None]]
    out.copy_((y if skip_weighted else y * weights[..., None]).sum(dim=1))


@op
def mla_decode_kvcache_cpu(out, query, cache, scale, block_table, seq_lens):
    for b, n in enumerate(seq_lens.tolist()):
        latent = cache[block_table[b].long()].flatten(0, -2)[:n].float()
        out[b] = (query[b].float() @ latent.T * scale).softmax(-1) @ latent[:, : out.shape[-1]]


def topk_softmax(weights, ids, _, logits, renormalize=False, bias=None, is_padding=None):
    assert is_padding is None
    scores = logits.float().softmax(-1)
    ids.copy_((scores if bias is None else scores + bias).topk(ids.shape[1]).indices)
    top = scores.gather(1, ids.long())
    weights.copy_(top / top.sum(-1, keepdim=True) if renormalize else top)


_custom_ops.topk_softmax = topk_softmax


def all_gatherv(self, tensors, dim=0, sizes=None):
    by_rank = [None] * self.world_size
    torch.distributed.all_gather_object(by_rank, tensors, self.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
