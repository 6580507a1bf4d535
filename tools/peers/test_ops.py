"""The f64 references of the stand-alone ops agree with PyTorch, on the cases that check them."""

import json
import subprocess
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F


def norm(c, x, weight):
    return F.rms_norm(x, weight.shape, weight + getattr(c, "offset", 0), c.eps)


def gate_and_up(c):
    return c.packed.chunk(2, -1) if hasattr(c, "packed") else (c.gate, c.up)


def gelu(c, x):
    return F.gelu(x, approximate="tanh" if c.tanh else "none")


def mapped(c):
    smooth = F.softplus(c.a) * c.b.tanh() / (c.c.abs() + 0.5).sqrt()
    return smooth + torch.minimum(c.c, c.d).clamp(min=-0.5) * (c.a < c.b) - 2


def places(c, tokens):
    """Each token's sequence, if they are packed, and its position."""
    if hasattr(c, "starts"):
        counts = c.starts.diff().long()
        sequences = torch.arange(len(counts)).repeat_interleave(counts)
        return sequences, (c.lengths - c.starts[1:]).long()[sequences] + torch.arange(tokens)
    given = c.positions.long() if hasattr(c, "positions") else torch.tensor([int(c.position)])
    return torch.zeros(tokens).long(), given if len(given) > 1 else given + torch.arange(tokens)


def slots(c, sequences, positions):
    if not hasattr(c, "pages"):
        return sequences, positions
    size = c.keys.shape[2]
    return c.pages.long()[sequences, positions // size], positions % size


def rope(c, x):
    """Turns [..., T, H, D] as complex numbers."""
    if hasattr(c, "cos"):
        turns = torch.complex(c.cos, c.sin)
    else:
        i = torch.arange(int(c.pairs)).double()
        frequencies = c.theta ** (-i / c.pairs) / (1 + c.factor_step * i)
        turns = torch.exp(1j * places(c, x.shape[-3])[1][:, None] * frequencies)
    pairs, y = turns.shape[1], x.clone()
    a, b = slice(0, pairs), slice(pairs, 2 * pairs)
    if c.adjacent:
        a, b = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turned = torch.complex(x[..., a], x[..., b]) * turns[:, None]
    y[..., a], y[..., b] = turned.real, turned.imag
    return y


def appended(c, cache, new):
    cache, batches = cache.clone(), new.reshape(-1, *new.shape[-3:])
    sequences, positions = places(c, batches.shape[1])
    for batch, tokens in enumerate(batches):
        page, slot = slots(c, sequences + batch, positions)
        cache[page, :, slot] = tokens
    return cache


def compacted(c, cache):
    source, count = int(c.source), int(c.count)
    return torch.cat([cache[:, source : source + count], cache[:, count:]], 1)


def attention(c):
    def one(query, sequence, position):
        seen = torch.arange(max(0, position + 1 - int(c.window or 2**32)), position + 1)
        page, slot = slots(c, sequence.expand_as(seen), seen)
        k, v = (cache[page, :, slot].transpose(0, 1) for cache in (c.keys, c.values))
        return F.scaled_dot_product_attention(query[:, None], k, v, scale=c.scale, enable_gqa=True)

    return torch.stack([one(*token) for token in zip(c.q, *places(c, len(c.q)), strict=True)])


def ffn(c, z):
    return F.silu(F.linear(z, c.gate)) * F.linear(z, c.up)


def mhc_weight(c):
    return c.weight.T if c.deepseek else c.weight


def partials(c):
    length = -(-c.x.shape[1] // int(c.splits))
    spans = [slice(s * length, (s + 1) * length) for s in range(int(c.splits))]
    dots = [c.x[:, span] @ mhc_weight(c)[span] for span in spans]
    return torch.stack(dots), torch.stack([c.x[:, span].square().sum(1) for span in spans])


def finalize(c, dots, squares):
    n, r = int(c.streams), (squares / len(mhc_weight(c)) + c.eps).sqrt()
    scaled = torch.where(r[:, None] == 0, 0, dots / r[:, None])
    sections = [slice(0, n), slice(n, 2 * n), slice(2 * n, None)]
    alphas = [c.alpha_pre, c.alpha_post, c.alpha_res]
    pre, post, rest = (a * scaled[:, s] + c.bias[s] for a, s in zip(alphas, sections, strict=True))
    return torch.cat([pre.sigmoid() + 1e-6 * c.deepseek, 2 * post.sigmoid(), rest], 1), r


def coefficients(c):
    return finalize(c, c.x @ mhc_weight(c), c.x.square().sum(1))


def sinkhorn(c, y):
    n, eps = round((y.shape[1] + 1) ** 0.5) - 1, 1e-6 * c.deepseek
    m = y[:, 2 * n :].reshape(-1, n, n).softmax(2) + eps
    m = m / (m.sum(1, keepdim=True) + eps)
    for _ in range(19):
        m = m / (m.sum(2, keepdim=True) + eps)
        m = m / (m.sum(1, keepdim=True) + eps)
    return torch.cat([y[:, : 2 * n], m.flatten(1)], 1)


def streams(c):
    return c.x if c.x.dim() == 3 else c.x.unflatten(1, (int(c.streams), -1))


def read(c, y):
    return torch.einsum("tj,tjc->tc", y[:, : streams(c).shape[1]], streams(c))


def apply(c, y):
    n = streams(c).shape[1]
    m = y[:, 2 * n :].reshape(-1, n, n)
    return y[:, n : 2 * n, None] * c.f[:, None] + (m.mT if c.deepseek else m) @ streams(c)


OPS = {
    "add": lambda c: c.a + c.b,
    "mul": lambda c: c.a * c.b,
    "bias_add": lambda c: c.x + c.bias,
    "silu": lambda c: F.silu(c.x),
    "swiglu": lambda c: F.silu(gate_and_up(c)[0]) * gate_and_up(c)[1],
    "gelu": lambda c: gelu(c, c.x),
    "geglu": lambda c: gelu(c, gate_and_up(c)[0]) * gate_and_up(c)[1],
    "map": mapped,
    "copy": lambda c: c.x,
    "layer_norm": lambda c: F.layer_norm(
        c.x - c.x[:, :1], c.bias.shape, c.weight + c.offset, c.bias, c.eps
    ),
    "rms_norm": lambda c: norm(c, c.x, c.weight),
    "head_rms_norm": lambda c: norm(c, c.x, c.weight),
    "dual_rms_norm": lambda c: (norm(c, c.q, c.wq), norm(c, c.k, c.wk)),
    "add_rms_norm": lambda c: (norm(c, s := c.x + c.residual, c.weight), s)[: 1 if c.only else 2],
    "rms_norm_then_add": lambda c: c.residual + norm(c, c.x, c.weight),
    "rms_norm_swiglu": lambda c: F.silu(norm(c, c.x, c.weight)) * c.up,
    "gated_rms_norm": lambda c: norm(c, c.x, c.weight) * F.silu(c.gate),
    "rope": lambda c: rope(c, c.x),
    "kv_append": lambda c: (appended(c, c.keys, c.k), appended(c, c.values, c.v)),
    "kv_compact": lambda c: (compacted(c, c.keys), compacted(c, c.values)),
    "rope_qk_append": lambda c: (
        rope(c, c.q).transpose(1, 2),
        rope(c, c.k).transpose(1, 2),
        appended(c, c.keys, rope(c, c.k)),
    ),
    "rope_qkv_append": lambda c: (
        rope(c, c.q),
        rope(c, c.k),
        appended(c, c.keys, rope(c, c.k)),
        appended(c, c.values, c.v),
    ),
    "attention": attention,
    "matmul": lambda c: F.linear(c.x, c.weights),
    "embed": lambda c: F.embedding(c.ids.long(), F.pad(c.weights, (0, 0, 0, 1))),
    "q4k_gemv": lambda c: F.linear(c.x, c.weights),
    "q4k_gemm": lambda c: F.linear(c.x, c.weights),
    "gate_up_swiglu": lambda c: ffn(c, c.x),
    "norm_gate_up_swiglu_q4k": lambda c: ffn(c, norm(c, c.x, c.weight)),
    "mhc_coefficients": coefficients,
    "mhc_partials": partials,
    "mhc_finalize": lambda c: finalize(c, c.dots.sum(0), c.squares.sum(0)),
    "mhc_sinkhorn": lambda c: sinkhorn(c, c.y),
    "mhc_apply": lambda c: apply(c, c.y),
    "mhc_expand": lambda c: c.x[:, None].expand(-1, int(c.streams), -1),
    "mhc_read": lambda c: read(c, c.y),
    "mhc_head": lambda c: read(c, coefficients(c)[0]),
    "mhc_prepare": lambda c: (sinkhorn(c, y := coefficients(c)[0]), read(c, y)),
    # Between its two calls the coefficients are stored as f32.
    "mhc_layer": lambda c: apply(c, sinkhorn(c, coefficients(c)[0]).float().double()),
}


@pytest.fixture(scope="module")
def cases():
    by_op = defaultdict(list)
    for line in subprocess.check_output(["warpweld", "ops", "cases"]).splitlines():
        case = json.loads(line)
        by_op[case["op"]].append(case)
    return by_op


def tensor(values):
    return torch.tensor(
        [torch.nan if value is None else value for value in values], dtype=torch.float64
    )


def test_every_op_is_compared(cases):
    assert set(cases) == set(OPS)


@pytest.mark.parametrize("op", OPS)
def test_the_reference_agrees(op, cases):
    assert len(cases[op]) >= 3
    for case in cases[op]:
        inputs = {name: tensor(t["values"]).view(t["shape"]) for name, t in case["inputs"].items()}
        results = OPS[op](SimpleNamespace(**inputs, **case["options"]))
        results = results if isinstance(results, tuple) else (results,)
        for found, expected in zip(case["expected"], results, strict=True):
            # A frequency's last bit is 10⁻¹⁰ radians at a position of a million, and an eps that
            # a kernel takes as f32 differs from this one in its eighth digit.
            torch.testing.assert_close(tensor(found), expected.flatten(), rtol=1e-9, atol=1e-9)
