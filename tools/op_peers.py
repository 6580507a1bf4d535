#!/usr/bin/env python3
"""Times Warpweld's ops beside PyTorch, torch.compile and Liger on one GPU, and prints a table.

All are timed alike, in bf16: one graph holds a call on each of several sets of buffers, and is
replayed back to back. Needs `torch`, `liger-kernel`, and `warpweld` on PATH.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier, Lock
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger  # type: ignore[import-not-found]
from torch import Tensor

Case = tuple[str, tuple[int, ...]]
EPS = 1e-6
# As in `warpweld ops bench`, a call that moves more than this has fewer sets of buffers.
LARGE_BYTES = 1e7

USUAL: list[Case] = [
    ("rms_norm", (1, 4096)),
    ("add_rms_norm", (1, 4096)),
    ("rope_qkv_append", (1, 32, 8, 128)),
    ("rms_norm", (16384, 4096)),
    ("add_rms_norm", (16384, 4096)),
    ("layer_norm", (16384, 4096)),
    ("swiglu", (16384, 14336)),
    ("rms_norm", (524288, 128)),
    ("rms_norm", (1024, 65536)),
    ("rope_qkv_append", (16384, 32, 8, 128)),
    ("mhc_layer", (1, 4, 4096)),
    ("mhc_layer", (8192, 4, 4096)),
    *[("q4k_gemm", (rows, 14336, 4096)) for rows in (1, 16, 64, 512, 4096)],
]

ODD: list[Case] = [
    ("rms_norm", (7, 5120)),
    ("rms_norm", (777, 2880)),
    ("rms_norm", (20011, 3584)),
    ("rms_norm", (9001, 4099)),
    ("rms_norm", (300007, 80)),
    ("rms_norm", (3, 300000)),
    ("add_rms_norm", (5003, 7168)),
    ("add_rms_norm", (61, 18432)),
    ("layer_norm", (50021, 768)),
    ("layer_norm", (3001, 12290)),
    ("swiglu", (33, 18944)),
    ("swiglu", (4099, 11007)),
    ("rope_qkv_append", (3001, 28, 4, 96)),
    ("rope_qkv_append", (37, 14, 2, 64)),
    ("mhc_layer", (1001, 4, 7168)),
]


class Peers(NamedTuple):
    """One op, as the peers compute it."""

    shapes: list[tuple[int, ...]]
    plain: Callable[..., Any]
    liger: Callable[..., Any] | None = None
    # The inputs that are f32.
    single: tuple[int, ...] = ()


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, list(weight.shape), weight, EPS), total


def rope_append(*tensors: Tensor) -> Tensor:
    """Unlike Warpweld's, it does not also return the turned k."""
    q, k, v, cos, sin, keys, values = tensors

    def turn(x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)

    keys.copy_(turn(k).transpose(0, 1))
    values.copy_(v.transpose(0, 1))
    return turn(q)


def mhc(x: Tensor, f: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    flat, n = x.flatten(1), x.shape[1]
    inverse_rms = torch.rsqrt(flat.float().square().mean(1, keepdim=True) + EPS)
    y = (flat @ weight).float() * inverse_rms * alpha + bias
    pre, post = y[:, :n].sigmoid(), 2 * y[:, n : 2 * n].sigmoid()
    m = y[:, 2 * n :].view(-1, n, n).exp()
    for _ in range(20):
        m = m / m.sum(2, keepdim=True)
        m = m / m.sum(1, keepdim=True)
    read = (pre[..., None] * x).sum(1)
    mixed = post[..., None] * f[:, None] + (m[..., None] * x[:, None]).sum(2)
    return read.to(x.dtype), mixed.to(x.dtype)


def liger_mhc(x: Tensor, f: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor) -> tuple[Any, Any]:
    pre, post, m = liger.liger_mhc_coeffs(x, weight, bias, alpha, alpha, alpha)
    return liger.liger_mhc_pre(x, pre), liger.liger_mhc_post_res(x, f, post, m)


def peers(op: str, shape: tuple[int, ...]) -> Peers:
    match op, shape:
        case "rms_norm", (_, columns):
            return Peers(
                [shape, (columns,)],
                lambda x, w: F.rms_norm(x, w.shape, w, EPS),
                lambda x, w: liger.liger_rms_norm(x, w, EPS),
            )
        case "add_rms_norm", (_, columns):
            return Peers(
                [shape, shape, (columns,)],
                add_rms_norm,
                lambda x, y, w: liger.liger_fused_add_rms_norm(x, y, w, EPS),
            )
        case "layer_norm", (_, columns):
            return Peers(
                [shape, (columns,), (columns,)],
                lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
                lambda x, w, b: liger.liger_layer_norm(x, w, b, EPS),
            )
        case "swiglu", _:
            return Peers([shape, shape], lambda g, u: F.silu(g) * u, liger.liger_swiglu)
        case "rope_qkv_append", (tokens, heads, kv_heads, dim):
            new, table = (tokens, kv_heads, dim), (tokens, 1, dim // 2)
            cache = (kv_heads, tokens, dim)
            shapes = [(tokens, heads, dim), new, new, table, table, cache, cache]
            return Peers(list(shapes), rope_append, single=(3, 4))
        case "mhc_layer", (tokens, n, columns):
            width = n * (n + 2)
            inputs = [shape, (tokens, columns), (n * columns, width), (width,), ()]
            return Peers(inputs, mhc, liger_mhc, single=(3, 4))
        case "q4k_gemm", (rows, outputs, columns):
            # This is cuBLAS, on weights that are not quantised.
            return Peers([(rows, columns), (outputs, columns)], F.linear)
    raise ValueError(f"{op} has no peer for {shape}")


def inputs(peer: Peers) -> list[Tensor]:
    def one(index: int, shape: tuple[int, ...]) -> Tensor:
        dtype = torch.float32 if index in peer.single else torch.bfloat16
        return torch.randn(shape, device="cuda", dtype=dtype) * (1 if shape else 0.01)

    return [one(index, shape) for index, shape in enumerate(peer.shapes)]


def microseconds(function: Callable[..., Any], peer: Peers, sets: int) -> float:
    buffers = [inputs(peer) for _ in range(sets)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [function(*tensors) for tensors in buffers]

    def seconds(replays: int) -> float:
        start = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / replays

    seconds(1)
    replays = math.ceil(5e-3 / seconds(1))
    return statistics.median(seconds(replays) for _ in range(7)) / len(outputs) * 1e6


def warpweld(op: str, cases: list[Case]) -> dict[Case, Any]:
    shapes = ",".join("x".join(map(str, shape)) for name, shape in cases if name == op)
    command = ["warpweld", "ops", "bench", "--device", "cuda", "--json", "--only", op]
    rows = json.loads(subprocess.check_output([*command, "--shape", shapes]))
    return {(op, tuple(row["shape"])): row for row in rows}


def measure(ours: dict[Case, Any], ready: Barrier, gpu: Lock, patience: float) -> None:
    """Compiles beside the other workers, and then times alone."""
    torch.set_grad_enabled(False)
    prepared = []
    for op, shape in ours:
        peer = peers(op, shape)
        compiled = None if op == "q4k_gemm" else torch.compile(peer.plain, dynamic=False)
        functions = [works(f, inputs(peer)) for f in (peer.plain, compiled, peer.liger)]
        prepared.append((f"{op} {'×'.join(map(str, shape))}", peer, functions))
    torch.cuda.empty_cache()
    with contextlib.suppress(threading.BrokenBarrierError):
        ready.wait(patience)
    for (name, peer, functions), row in zip(prepared, ours.values(), strict=True):
        own, rate = row["microseconds"], row["bytes_per_second"]
        with gpu:
            sets = 4 if rate * own / 1e6 > LARGE_BYTES else 32
            times = [microseconds(f, peer, sets) if f else math.inf for f in functions]
            cells = ["" if us == math.inf else f"{us:.2f}" for us in [*times, own]]
            cells = [name, *cells, f"{min(times) / own:.2f}", f"{rate / 1e12:.2f}"]
            print("|", " | ".join(cells), "|", flush=True)


def works(function: Callable[..., Any] | None, tensors: list[Tensor]) -> Callable[..., Any] | None:
    """The function once it has run, or None if it refuses the shape, as Liger does wide rows."""
    try:
        for _ in range(2 if function else 0):
            assert function
            function(*tensors)
    except RuntimeError as refusal:
        print(f"a peer is left out: {str(refusal)[:100]}")
        return None
    return function


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", choices=["usual", "odd", "all"], default="all")
    parser.add_argument("--only", metavar="OP", help="time this op alone")
    parser.add_argument("--workers", type=int, default=8, help="processes that compile at once")
    parser.add_argument(
        "--patience", type=float, default=600, help="seconds that timing waits for compilers"
    )
    args = parser.parse_args()
    cases = {"usual": USUAL, "odd": ODD, "all": USUAL + ODD}[args.shapes]
    cases = [case for case in cases if args.only in (None, case[0])]
    ours = {case: row for op in dict(cases) for case, row in warpweld(op, cases).items()}

    # mHC takes longest to compile, so each of its cases has a worker to itself.
    slow = [[case] for case in cases if case[0] == "mhc_layer"]
    rest = [case for case in cases if case[0] != "mhc_layer"]
    shares = slow + [rest[first :: args.workers] for first in range(args.workers)]
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(len(shares)), context.Lock(), args.patience)
    work = [({case: ours[case] for case in share}, *shared) for share in shares]
    workers = [context.Process(target=measure, args=arguments) for arguments in work]
    print("| Op and shape | PyTorch | torch.compile | Liger | Warpweld | Over the best | TB/s |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for worker, share in zip(workers, shares, strict=True):
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4" if share in slow else "1"
        worker.start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        raise SystemExit("some cases failed")


if __name__ == "__main__":
    main()
