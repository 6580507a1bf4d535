"""The models that the comparisons with transformers and llama.cpp share."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from programs import convert, run


@pytest.fixture(scope="session")
def smollm2() -> Path:
    """A real model's safetensors."""
    files = ["*.json", "model.safetensors", "merges.txt"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.fixture(scope="session")
def smollm2_q4_k_m(smollm2: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The same model, as llama.cpp converts and quantises it."""
    folder = tmp_path_factory.mktemp("smollm2")
    convert(smollm2, folder / "f16.gguf", "f16")
    run("llama-quantize", folder / "f16.gguf", folder / "q4_k_m.gguf", "Q4_K_M")
    return folder / "q4_k_m.gguf"
