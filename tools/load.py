#!/usr/bin/env python3
"""Times a running OpenAI-compatible server through HTTP, on the loads of `warpweld bench`.

Prompts are random token ids and answers are streamed, so any model will do, even one from
synth_gguf.py. The decoding rate comes from the time by which answers of n + 1 tokens outlast
answers of one. Each figure is a median, after one run to warm up.
"""

import argparse
import asyncio
import json
import os
import random
import re
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Answer:
    first_token_at: float
    cached_tokens: int


def prompt(tokens: int) -> list[int]:
    return random.choices(range(48, 90), k=tokens)


async def complete(url: str, tokens: list[int], answer_tokens: int) -> Answer:
    """Stream one completion. It is parsed only at the end, to keep the client light."""
    address = urlsplit(url)
    fields = {"prompt": tokens, "max_tokens": answer_tokens, "ignore_eos": True, "stream": True}
    body = json.dumps({**fields, "model": "any", "stream_options": {"include_usage": True}})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Authorization: Bearer {os.environ.get('WARPWELD_API_KEY', 'none')}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection(address.hostname, address.port or 80)
    writer.write((head + body).encode())
    response, first_token_at = b"", 0.0
    while b"data: [DONE]" not in response[-64:] and (piece := await reader.read(1 << 16)):
        response += piece
        if not first_token_at and b"data: " in response:
            first_token_at = time.perf_counter()
    writer.close()
    counts = dict(re.findall(rb'"(completion|cached)_tokens": ?(\d+)', response[-2000:]))
    if int(counts.get(b"completion", 0)) != answer_tokens:
        raise ValueError(f"expected {answer_tokens} tokens, and got: {response[-500:]!r}")
    return Answer(first_token_at, int(counts.get(b"cached", 0)))


async def decode(url: str, streams: int, depth: int, tokens: int) -> list[float]:
    """Tokens a second: while decoding, and over whole requests."""

    async def seconds(answer_tokens: int) -> float:
        requests = [complete(url, prompt(depth), answer_tokens) for _ in range(streams)]
        start = time.perf_counter()
        await asyncio.gather(*requests)
        return time.perf_counter() - start

    short, long = await seconds(1), await seconds(tokens + 1)
    return [streams * tokens / (long - short), streams * (tokens + 1) / long]


async def first_token(url: str, prefix: list[int]) -> list[float]:
    """The milliseconds to the first token after `prefix` and 16 new tokens, and those cached."""
    tokens, start = prefix + prompt(16), time.perf_counter()
    answer = await complete(url, tokens, 1)
    return [1000 * (answer.first_token_at - start), answer.cached_tokens]


async def medians(run: Callable[[], Awaitable[list[float]]], repetitions: int) -> list[float]:
    runs = [await run() for _ in range(1 + repetitions)]
    return [statistics.median(column) for column in zip(*runs[1:], strict=True)]


async def report_decoding(url: str, streams: int, repetitions: int) -> None:
    depth, tokens = (1, 128) if streams == 1 else (128, 64)
    rate, whole = await medians(lambda: decode(url, streams, depth, tokens), repetitions)
    print(f"streams {streams}: {rate:.1f} tokens a second ({whole:.1f} counting the prompts)")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080")
    parser.add_argument("--streams", default="1,64", help="counts of streams, with commas between")
    parser.add_argument("--prefix", type=int, default=4096, help="cached tokens; 0 skips that test")
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    args = parser.parse_args()
    for streams in args.streams.split(","):
        await report_decoding(args.url, int(streams), args.repetitions)
    if args.prefix:
        prefix = prompt(args.prefix)
        ms, cached = await medians(lambda: first_token(args.url, prefix), args.repetitions)
        print(f"prefix {args.prefix}: first token in {ms:.1f} ms, with {cached:.0f} tokens cached")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
