#!/usr/bin/env python3
"""Time Warpweld and llama.cpp on the same files and GPU, and print a Markdown table.

    side_by_side.py WARPWELD LLAMA_CPP_BIN FILE... [--decode-only FILE...] [--chart OUT.svg]

llamacpp.sh builds the peer, and synth_gguf.py makes files of any shape.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

# Tokens a second, by the name of the test.
Rates = dict[str, float]

REPETITIONS = "5"
STREAMS = "8,32,64"
DECODE = "Decode 128"


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_name(prompt: int, depth: int, streams: int) -> str:
    if prompt:
        return f"Prefill {prompt:,}"
    if streams > 1:
        return f"{streams} streams"
    return f"Decode at depth {depth:,}" if depth else DECODE


def single_stream_tests(everything: bool) -> list[list[str]]:
    """The flags are the same for both. Decoding comes first, since prompts lower the clock."""
    decode = ["-p", "0", "-n", "128"]
    if not everything:
        return [decode]
    return [[*decode, "-d", "0,8192"], ["-p", "512,4096", "-n", "0"]]


def warpweld(binary: Path, file: Path, everything: bool) -> Rates:
    tests = single_stream_tests(everything)
    if everything:
        tests.append(["-p", "0", "--streams", STREAMS])
    rates = {}
    for flags in tests:
        command = ["bench", str(file), "--device", "cuda", "--json", "-r", REPETITIONS, *flags]
        for row in json.loads(output(binary, *command)):
            prompt = row["tokens"] if row["test"] == "prefill" else 0
            rates[test_name(prompt, row["depth"], row["streams"])] = row["tokens_per_second"]
    return rates


def llama_cpp(folder: Path, file: Path, everything: bool) -> Rates:
    common = ["-m", str(file), "-ngl", "99", "-fa", "on", "-ub", "2048"]
    rates = {}
    for flags in single_stream_tests(everything):
        lines = output(folder / "llama-bench", *common, "-r", REPETITIONS, "-o", "jsonl", *flags)
        for row in map(json.loads, lines.splitlines()):
            name = test_name(row["n_prompt"], row["n_depth"], 1)
            rates[name] = statistics.median(row["samples_ts"])
    if everything:
        load = ["-c", "16384", "-npp", "128", "-ntg", "64", "-npl", STREAMS]
        for line in output(folder / "llama-batched-bench", *common, *load).splitlines():
            cells = [cell.strip() for cell in line.split("|")]
            if len(cells) > 8 and cells[3].isdigit():
                rates[test_name(0, 0, int(cells[3]))] = float(cells[8])
    return rates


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
    parser.add_argument("warpweld", type=Path)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--decode-only", type=Path, nargs="+", default=[], metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    args = parser.parse_args()
    decoding = {}
    print("| Model | Test | llama.cpp | Warpweld | Ratio |\n|---|---|---|---|---|")
    for file in [*args.files, *args.decode_only]:
        peer = llama_cpp(args.llama_cpp, file, file in args.files)
        ours = warpweld(args.warpweld, file, file in args.files)
        for test, rate in ours.items():
            cells = f"{peer[test]:,.0f} | {rate:,.0f} | {rate / peer[test]:.2f}x"
            print(f"| {file.stem} | {test} | {cells} |", flush=True)
        decoding[file.stem] = (peer[DECODE], ours[DECODE])
        if args.chart:
            args.chart.write_text(chart(decoding))


if __name__ == "__main__":
    main()
