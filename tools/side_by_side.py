#!/usr/bin/env python3
"""Time Warpweld and llama.cpp on the same files and device, and print a Markdown table.

    side_by_side.py WARPWELD LLAMA_CPP_BIN FILE... [--decode-only FILE...] [--chart OUT.svg]
    side_by_side.py WARPWELD LLAMA_CPP_BIN FILE... --cpu THREADS [--depth N] [--streams N] [-n N]

On the CPU it also gives the time to a first token, the resident memory, and the file's bytes times
the rate of decoding as a share of the memory's bandwidth, which is measured again for each file.

llamacpp.sh builds the peer, and synth_gguf.py makes files of any shape.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy

# Tokens a second, by the name of the test.
Rates = dict[str, float]

FIRST_TOKEN = ["-p", "Write a short poem about the sea.", "-n", "1", "-c", "4096"]


@dataclass(frozen=True)
class Setup:
    """What to time, and the flags that put each program on the device."""

    ours: list[str]
    peer: list[str]
    prompts: str
    depth: int
    streams: str
    decoded: int = 128
    repetitions: int = 5

    def test_name(self, prompt: int = 0, depth: int = 0, streams: int = 1) -> str:
        if prompt:
            return f"Prefill {prompt:,}"
        if streams > 1:
            return f"{streams} streams"
        return f"Decode at depth {depth:,}" if depth else f"Decode {self.decoded}"

    def single_stream_tests(self, everything: bool) -> list[list[str]]:
        """The flags are the same for both. Decoding comes first, since prompts lower the clock."""
        repeat = ["-r", str(self.repetitions)]
        depths = f"0,{self.depth}" if everything and self.depth else "0"
        tests = [[*repeat, "-p", "0", "-n", str(self.decoded), "-d", depths]]
        return [*tests, [*repeat, "-p", self.prompts, "-n", "0"]] if everything else tests


def setup_for(threads: int | None) -> Setup:
    if threads is None:
        peer = ["-ngl", "99", "-fa", "on", "-ub", "2048"]
        return Setup(["--device", "cuda"], peer, "512,4096", 8192, "8,32,64")
    count = ["-t", str(threads)]
    return Setup(["--device", "cpu", *count], ["-ngl", "0", "-fa", "on", *count], "512", 4096, "8")


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def warpweld(binary: Path, file: Path, setup: Setup, everything: bool) -> Rates:
    tests = setup.single_stream_tests(everything)
    if everything and setup.streams != "0":
        tests.append(["-r", str(setup.repetitions), "-p", "0", "--streams", setup.streams])
    rates = {}
    for flags in tests:
        command = ["bench", str(file), "--json", *setup.ours, *flags]
        for row in json.loads(output(binary, *command)):
            prompt = row["tokens"] if row["test"] == "prefill" else 0
            rates[setup.test_name(prompt, row["depth"], row["streams"])] = row["tokens_per_second"]
    return rates


def llama_cpp(folder: Path, file: Path, setup: Setup, everything: bool) -> Rates:
    common = ["-m", str(file), *setup.peer]
    rates = {}
    for flags in setup.single_stream_tests(everything):
        lines = output(folder / "llama-bench", *common, "-o", "jsonl", *flags)
        for row in map(json.loads, lines.splitlines()):
            name = setup.test_name(row["n_prompt"], row["n_depth"], 1)
            rates[name] = statistics.median(row["samples_ts"])
    if everything and setup.streams != "0":
        context = 256 * max(map(int, setup.streams.split(",")))
        load = ["-c", str(context), "-npp", "128", "-ntg", "64", "-npl", setup.streams]
        for line in output(folder / "llama-batched-bench", *common, *load).splitlines():
            cells = [cell.strip() for cell in line.split("|")]
            if len(cells) > 8 and cells[3].isdigit():
                rates[setup.test_name(0, 0, int(cells[3]))] = float(cells[8])
    return rates


def cost(command: list[str | Path], repetitions: int) -> tuple[float, float]:
    """The median seconds that a command takes, and the most megabytes that it has resident."""
    seconds, megabytes, quiet = [], 0.0, subprocess.DEVNULL
    for _ in range(repetitions):
        start = time.perf_counter()
        child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(child.pid, 0)
        seconds.append(time.perf_counter() - start)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)
        megabytes = max(megabytes, usage.ru_maxrss * 1024 / 1e6)
    return statistics.median(seconds), megabytes


def first_token_rows(binary: Path, folder: Path, file: Path, setup: Setup) -> list[list[str]]:
    completion: list[str | Path] = [folder / "llama-completion", "-m", file, "-no-cnv"]
    peer = cost([*completion, *setup.peer, *FIRST_TOKEN], setup.repetitions)
    ours = cost([binary, "run", file, "--raw", *setup.ours, *FIRST_TOKEN], setup.repetitions)
    memory = f"Resident MB (the file has {file.stat().st_size / 1e6:,.0f})"
    return [
        [
            "Seconds to a first token",
            f"{peer[0]:.2f}",
            f"{ours[0]:.2f}",
            f"{peer[0] / ours[0]:.2f}x",
        ],
        [memory, f"{peer[1]:,.0f}", f"{ours[1]:,.0f}", ""],
    ]


def read_bytes_per_second(threads: int) -> float:
    """The best of five sweeps through 2 GiB. NumPy's maximum is vectorised, and frees the GIL."""
    parts = [numpy.ones((2 << 30) // threads, numpy.uint8) for _ in range(threads)]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(numpy.max, parts))
            seconds.append(time.perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(seconds)


def read_bandwidth(threads: int) -> float:
    """A child's peak memory starts from its parent's, so the arrays get a process of their own."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(read_bytes_per_second, threads).result()


def figure(rate: float) -> str:
    return f"{rate:.1f}" if rate < 50 else f"{rate:,.0f}"


def chart(decoding: dict[str, tuple[float, float]]) -> str:
    """A pair of bars for each model, to the scale of llama.cpp's speed on that model."""
    left, pitch = 130, 52
    unit = 400 / max(ours / peer for peer, ours in decoding.values())
    height = 44 + pitch * len(decoding)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="720" height="{height}" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Decoding one stream, tokens a second</text>',
    ]
    for index, (model, (peer, ours)) in enumerate(decoding.items()):
        top = 38 + pitch * index
        parts.append(f'<text x="10" y="{top + 24}">{model}</text>')
        for y, rate, colour, label in [
            (top, peer, "#b8bec6", f"llama.cpp {peer:,.0f}"),
            (top + 21, ours, "#1f6feb", f"Warpweld {ours:,.0f} ({ours / peer:.2f}x)"),
        ]:
            width = round(unit * rate / peer)
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="19" fill="{colour}"/>')
            parts.append(f'<text x="{left + width + 6}" y="{y + 14}">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("warpweld", type=lambda name: Path(name).resolve())
    parser.add_argument("llama_cpp", type=lambda name: Path(name).resolve())
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--decode-only", type=Path, nargs="+", default=[], metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    parser.add_argument("--cpu", type=int, metavar="THREADS")
    parser.add_argument("--depth", type=int, help="of the deep context; 0 leaves that test out")
    parser.add_argument("--streams", metavar="N,..", help="0 leaves that test out")
    parser.add_argument("-n", "--decoded", type=int, help="the tokens that one stream decodes")
    parser.add_argument("-r", "--repetitions", type=int)
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("depth", "streams", "decoded", "repetitions")}
    setup = replace(setup_for(args.cpu), **{k: v for k, v in options.items() if v is not None})
    decoding = {}
    print("| Model | Test | llama.cpp | Warpweld | Ratio |\n|---|---|---|---|---|")
    for file in [*args.files, *args.decode_only]:
        peer = llama_cpp(args.llama_cpp, file, setup, file in args.files)
        bandwidth = read_bandwidth(args.cpu) if args.cpu else 0
        ours = warpweld(args.warpweld, file, setup, file in args.files)
        rows = [
            [test, figure(peer[test]), figure(rate), f"{rate / peer[test]:.2f}x"]
            for test, rate in ours.items()
        ]
        decoding[file.stem] = (peer[setup.test_name()], ours[setup.test_name()])
        if args.cpu:
            shares = [
                f"{rate * file.stat().st_size / bandwidth:.0%}" for rate in decoding[file.stem]
            ]
            rows.append([f"Decoding's share of {bandwidth / 1e9:.0f} GB/s", *shares, ""])
            rows += first_token_rows(args.warpweld, args.llama_cpp, file, setup)
        for row in rows:
            print(f"| {' | '.join([file.stem, *row])} |", flush=True)
        if args.chart:
            args.chart.write_text(chart(decoding))


if __name__ == "__main__":
    main()
