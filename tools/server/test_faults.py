"""Bad requests, clients that leave, and engines that fail."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import CHAT, GENERATED, RUNNING, TEXT, WAITING, Server, script, user, wait_for

ENDLESS = script("a", "loop")
NESTED = "[" * 100_000 + "]" * 100_000


@pytest.fixture(scope="module")
def server():
    with Server.scripted() as server:
        yield server


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body}}}


def chain(links):
    """A schema that is shallow as JSON, and deep once its references are followed."""
    step = {f"{n}": {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}]} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": {**step, f"{links}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "im_end", "content": "a"}]}, "messages[0].role"),
        ({"messages": user(None)}, "messages[0].content"),
        ({"messages": user([{"type": "image_url"}])}, "image_url"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 0}, "choices"),
        ({"n": 2**63}, "choices"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"999": 1}}, "token 999"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "function.name"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (schema({"type": "colour"}), "colour"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"$ref": "#/nowhere"}), "response_format"),
        (schema(chain(20_000)), "at most 10000 values"),
        (schema({"properties": dict.fromkeys(range(1001), True)}), "1000 properties"),
        (schema({"pattern": "a?" * 10_000}), "patterns"),
        (schema({"multipleOf": 99999989}), "multipleOf"),
    ],
)
def test_a_bad_field_is_named(server, fields, cause):
    response = server.send(CHAT, {"messages": user("a"), "stream": True, **fields})
    assert response.status == 400 and cause in json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"", 400),
        (CHAT, b"[]", 400),
        (CHAT, b'{"a": "\xff"}', 400),
        (TEXT, f'{{"prompt": "a", "other": {NESTED}}}', 400),
        (TEXT, {"prompt": []}, 400),
        (TEXT, {"prompt": [999]}, 400),
        (TEXT, b" " * (9 << 20), 413),
        (TEXT, [b" " * (1 << 20)] * 9, 413),
        (TEXT, None, 405),
        ("/detokenize", {"tokens": [999]}, 400),
        ("/v1/embeddings", {}, 404),
    ],
    ids=range(11),
)
def test_a_bad_request_is_refused_quickly(server, path, body, status):
    start, response = time.monotonic(), server.send(path, body)
    assert (response.status, time.monotonic() - start < 2) == (status, True)
    assert json.load(response)["error"].keys() == {"message", "type", "param", "code"}


def test_the_deepest_schema_is_followed(server):
    answer = server.chat("a", reasoning_effort="none", **schema(chain(2490)))
    assert answer.choices[0].message.content == "null"


def test_nothing_is_cut_to_fit_the_context():
    def prompt(tokens):
        return [*ENDLESS.encode().rjust(tokens - 1), 260]

    with Server.scripted(context=64) as server:
        [choice] = server.complete(prompt(60), max_tokens=1000).choices
        assert (choice.text, choice.finish_reason) == ("aaaa", "length")
        with pytest.raises(openai.BadRequestError, match="65 tokens.* 64") as refusal:
            server.complete(prompt(65), max_tokens=1000)
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_at_any_point(stream):
    with Server.scripted(parallel=2, step_ms=20) as server:
        neighbour = server.chat(script("abc" * 25), stream=True)
        with server.open(ENDLESS, stream=stream):
            wait_for(lambda: server.metric(RUNNING) == 2)
            with server.open(ENDLESS, stream=stream):
                wait_for(lambda: server.metric(WAITING) == 1)
            wait_for(lambda: server.metric(WAITING) == 0, 1)
        wait_for(lambda: server.metric(RUNNING) <= 1, 1)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in neighbour) == "abc" * 25
        server.wait_until_idle()
        before = server.metric(GENERATED)
        with server.open("a" * 8000 + ENDLESS, stream=stream):
            wait_for(lambda: server.metric(RUNNING) == 1)
        server.wait_until_idle()
        assert server.metric(GENERATED) == before


def test_a_client_that_stops_reading_is_dropped():
    fields = {"stream": True, "logprobs": True, "top_logprobs": 20}
    with Server.scripted(context=32768) as server, server.open(ENDLESS, **fields):
        assert server.chat(script("hi")).choices[0].message.content == "hi"
        wait_for(lambda: server.metric(GENERATED) > 100)
        server.wait_until_idle()
        assert server.metric(GENERATED) < 20_000


def test_a_full_queue_refuses_and_a_busy_engine_is_healthy():
    with Server.scripted(parallel=1, queue=1, step_ms=1500) as server:
        with server.open(ENDLESS, n=2, stream=True) as first:
            first.recv(1)
            start = time.monotonic()
            with pytest.raises(openai.RateLimitError):
                server.chat("a")
            assert server.send("/health").status == 200
            assert time.monotonic() - start < 1
        wait_for(lambda: server.send("/tokenize", {"prompt": "a"}).status == 200)


@pytest.mark.parametrize(("manner", "cause"), [("fail", "the script says so"), ("hang", "stuck")])
def test_a_broken_engine_fails_everyone(manner, cause):
    with Server.scripted(parallel=2, step_ms=5, timeout_ms=1000) as server:
        running = server.chat(ENDLESS, stream=True)
        culprit = server.chat("a" * 8000 + script("", manner), stream=True)
        with pytest.raises(openai.InternalServerError, match=cause):
            server.chat(ENDLESS)
        for stream in (running, culprit):
            with pytest.raises(openai.APIError, match=cause):
                list(stream)
        assert [server.send("/health").status, server.send(CHAT, {}).status] == [503, 503]
        server.process.terminate()
        assert server.process.wait(10) == 0
    assert cause in server.log


def test_logits_of_nan_fail_one_request(server):
    with pytest.raises(openai.InternalServerError, match="NaN"):
        server.chat(script("", "nan"))
    assert server.chat(script("hi")).choices[0].message.content == "hi"


def test_sigterm_lets_requests_finish():
    with Server.scripted(parallel=1, step_ms=10) as server, ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.chat, script("a" * 60)) for _ in range(2)]
        wait_for(lambda: server.metric(WAITING) == 1)
        server.process.send_signal(signal.SIGTERM)
        assert [answer.result().choices[0].message.content for answer in answers] == ["a" * 60] * 2
        assert server.process.wait(3) == 0
