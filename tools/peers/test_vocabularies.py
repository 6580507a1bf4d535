"""Token ids equal those that llama.cpp's authors recorded for its vocabulary-only files.

VOCABULARIES names a folder of such files, each `NAME.gguf` with its texts in `NAME.gguf.inp` and
their ids in `NAME.gguf.out`. Without that folder the test is skipped.
"""

import os
from pathlib import Path

import pytest
from programs import warpweld

FOLDER = os.environ.get("VOCABULARIES")
FILES = sorted(Path(FOLDER).glob("*.gguf")) if FOLDER else []


@pytest.mark.parametrize("vocabulary", FILES, ids=[path.stem for path in FILES])
def test_ids_equal_the_recorded_ones(vocabulary):
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    assert texts
    for text, line in zip(texts, lines, strict=True):
        ids = warpweld("tokenize", vocabulary, "--no-bos", "-p", text)
        assert ids == [int(word) for word in line.split()], repr(text)
