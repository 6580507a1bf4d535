"""Runs Warpweld and its peers.

`warpweld` and llama.cpp's tools must be on PATH, and LLAMA_CPP_SOURCE must name the folder that
`llamacpp.sh source` filled. `.ci/run peers` sees to both.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Word = str | int | Path
Logits = NDArray[np.float32]


def run(*words: Word) -> subprocess.CompletedProcess[bytes]:
    """Run a program to its end. A failure shows what it wrote to standard error."""
    command = [str(word) for word in words]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=900)
    if done.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{done.stderr.decode(errors='replace')[-3000:]}")
    return done


def warpweld(*words: Word) -> Any:
    """The JSON result of a Warpweld command."""
    return json.loads(run("warpweld", *words, "--json").stdout)


def logits(model: Path, text: str, rows: int, *flags: Word) -> Logits:
    """Warpweld's logits for the last tokens of a text."""
    output = run("warpweld", "logits", model, "-p", text, "--last", rows, *flags).stdout
    return np.frombuffer(output, np.float32).reshape(rows, -1)


def convert(folder: Path, gguf: Path, dtype: str) -> None:
    """Make a GGUF file of a folder of safetensors, with llama.cpp's converter."""
    converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    run(sys.executable, converter, folder, "--outtype", dtype, "--outfile", gguf)


def worst_error(found: Logits, expected: Logits) -> float:
    """The worst element's error over its magnitude plus its row's RMS. NaN passes no bound."""
    if found.shape != expected.shape:
        raise ValueError(f"the shapes differ: {found.shape} and {expected.shape}")
    rms = np.sqrt(np.mean(np.square(expected), axis=-1, keepdims=True))
    return float(np.max(np.abs(found - expected) / (np.abs(expected) + rms)))
