"""Thousands of mixed requests from many clients, in a cache too small for them all.

It runs the scripted model, whose answers can be checked, or the real one if WARPWELD_MODEL is set.
"""

import asyncio
import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import aiohttp
from servers import CHAT, TEXT, Server, script, user

REQUESTS, CLIENTS, ROUNDS = 2000, 200, 5
LONG_TOKENS = 400
IS_REAL = "WARPWELD_MODEL" in os.environ
MALFORMED = ["{", "[" * 999, '{"messages": 1}', json.dumps({"messages": user("a " * 2000)})]


async def ask(session, seed):
    """Make one request, check its answer, and say what kind it was."""
    dice = random.Random(seed)
    if seed % 10 == 0:
        async with session.post(CHAT, data=dice.choice(MALFORMED)) as response:
            assert response.status == 400 and "error" in await response.json()
        return "malformed"
    text = json.dumps({"n": str(seed) * dice.randint(1, 20)})
    question = f"Topic {dice.randrange(5)}. " * dice.randint(0, 20)
    # Long answers come in bursts, and outgrow the cache together.
    is_long = seed % 200 < 20
    question += "" if IS_REAL else script(text, "loop" if is_long else "")
    text = (text * LONG_TOKENS)[:LONG_TOKENS] if is_long else text
    path, fields = dice.choice(
        [(CHAT, {"messages": user(question)}), (TEXT, {"prompt": f"{question}<|go|>"})]
    )
    extra = [{}, {"n": 2}, {"stop": "zzz"}, {"response_format": {"type": "json_object"}}]
    fields |= dice.choice(extra[:3] if is_long else extra) | {
        "stream": dice.random() < 0.5,
        "seed": seed,
    }
    fields["max_tokens"] = dice.randint(1, 8) if IS_REAL else LONG_TOKENS
    if seed % 10 == 5:
        request = asyncio.create_task(answer(session, path, fields))
        await asyncio.sleep(dice.random() * 0.5)
        if not request.cancel():
            request.result()
        return "abandoned"
    texts = await answer(session, path, fields)
    assert len(texts) == fields.get("n", 1) and (IS_REAL or set(texts) == {text})
    return "answered"


async def answer(session, path, fields):
    async with session.post(path, json=fields) as response:
        body = await response.text()
        assert response.status == 200, body
    chunks = re.findall(r"^data: (.*)$", body, re.MULTILINE) if fields["stream"] else [body]
    assert not fields["stream"] or chunks.pop() == "[DONE]"
    texts = {}
    for choice in (choice for chunk in chunks for choice in json.loads(chunk)["choices"]):
        piece = choice.get(
            "text", (choice.get("delta") or choice.get("message", {})).get("content")
        )
        texts[choice["index"]] = texts.get(choice["index"], "") + (piece or "")
    return list(texts.values())


async def crowd(url, seeds):
    async def client():
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(900)) as session:
            return [await ask(session, seed) for seed in seeds]

    return Counter(sum(await asyncio.gather(*(client() for _ in range(CLIENTS))), []))


def resident_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024


def test_a_crowd_leaves_nothing_behind():
    real = ["-c", "1024", "--cache-tokens", "1024"]
    scripted = {"parallel": 16, "pages": 48, "context": 1024, "step_ms": 1}
    with Server.real(*real) if IS_REAL else Server.scripted(**scripted) as server:
        kinds, memory = Counter(), []
        for first in range(0, REQUESTS, REQUESTS // ROUNDS):
            kinds += asyncio.run(crowd(server.url, iter(range(first, first + REQUESTS // ROUNDS))))
            server.wait_until_idle()
            memory.append(resident_mib(server))
        preemptions = server.metric("vllm:num_preemptions_total")
        print(f"{kinds}; {preemptions:.0f} pre-emptions; MiB after each round: {memory}")
        assert kinds == {"answered": 1600, "abandoned": 200, "malformed": 200}
        assert IS_REAL or preemptions > 0
        assert server.send("/health").status == 200
        assert memory[-1] < 1.1 * memory[1] + 4
