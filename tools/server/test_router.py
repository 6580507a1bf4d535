"""Two workers behind vllm-router."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import openai
from servers import RUNNING, Server, script, user, wait_for

TEXT = "abc" * 50


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def read(stream):
    """The streamed text, or as much as came before a failure."""
    text = ""
    with suppress(openai.APIError, httpx2.TransportError):
        for chunk in stream:
            text += chunk.choices[0].delta.content or ""
    return text


def test_losing_a_worker_fails_only_its_own_requests():
    with ExitStack() as stack:
        workers = [stack.enter_context(Server.scripted(step_ms=10)) for _ in range(2)]
        port = free_port()
        command = [sys.executable, "-m", "vllm_router.launch_router", "--port", port]
        command += ["--prometheus-port", free_port(), "--policy", "round_robin"]
        command += ["--worker-urls", *(worker.url for worker in workers)]
        router = stack.enter_context(subprocess.Popen(command))
        stack.callback(router.kill)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="a", max_retries=0)

        def is_up():
            with suppress(openai.APIError):
                return client.models.list().data

        def ask(text):
            messages = user(script(text))
            return client.chat.completions.create(model="scripted", messages=messages, stream=True)

        wait_for(is_up)
        pool = stack.enter_context(ThreadPoolExecutor(8))
        streams = list(pool.map(ask, [TEXT] * 8))
        wait_for(lambda: [worker.metric(RUNNING) for worker in workers] == [4, 4])
        workers[0].process.kill()
        assert [read(stream) for stream in streams].count(TEXT) == 4
        assert [read(stream) for stream in pool.map(ask, ["later"] * 16)] == ["later"] * 16
