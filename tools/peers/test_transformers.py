"""Warpweld computes what transformers computes in float32."""

import shutil

import pytest
import torch
from programs import convert, logits, warpweld, worst_error
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# It fills more than a page of the cache, and more than the scaled models' original context.
TEXT = " ".join(f"Line {line} has {line * line} words." for line in range(12))
ROWS = 4

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 49152,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0}
# Each is an architecture, the type that its weights are stored in, and its other settings.
VARIANTS = {
    "llama3": ("llama", "bf16", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biased": ("llama", "f16", {"rope_parameters": LINEAR, "attention_bias": True}),
    "qwen2": ("qwen2", "f32", {}),
    "qwen3": ("qwen3", "bf16", {"head_dim": 128, "tie_word_embeddings": True}),
}
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# The CPU rounds only its cache, to f16. The GPU's kernels round activations to 16 bits too.
BOUNDS = {"cpu": 3e-3, "sim": 1e-2}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module", params=VARIANTS)
def tiny(request, smollm2, tmp_path_factory):
    """A random model in both formats, with SmolLM2's tokenizer, and its right logits."""
    architecture, dtype, settings = VARIANTS[request.param]
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SIZES, **settings)
    model = AutoModelForCausalLM.from_config(config)
    # The usual start (norms of one, biases of zero, faint attention) would hide wiring faults.
    for name, weight in model.named_parameters():
        spread = 0.3 if weight.ndim == 1 else weight.shape[1] ** -0.5
        torch.nn.init.normal_(weight, float("norm" in name), spread)

    folder = tmp_path_factory.mktemp(request.param)
    model.to(DTYPES[dtype]).save_pretrained(folder)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(smollm2 / name, folder)
    gguf = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    # transformers forces Qwen's word splitting on any folder whose model_type is qwen2, and the
    # converter then does not know the tokenizer. It picks the architecture by another field.
    relabelled = shutil.copytree(folder, gguf.with_name("relabelled"))
    text = (folder / "config.json").read_text()
    (relabelled / "config.json").write_text(text.replace('"qwen2"', '"llama"'))
    convert(relabelled, gguf, dtype)

    ids = AutoTokenizer.from_pretrained(smollm2)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = load(folder)(ids).logits[0, -ROWS:].numpy()
    return {"safetensors": folder, "gguf": gguf}, expected


@pytest.mark.parametrize("device", BOUNDS)
@pytest.mark.parametrize("file_format", ["safetensors", "gguf"])
@pytest.mark.parametrize("path", [[], ["--batch", 1]], ids=["prompt", "decode"])
def test_tiny_models_give_its_logits(tiny, device, file_format, path):
    models, expected = tiny
    found = logits(models[file_format], TEXT, ROWS, "--device", device, *path)
    error = worst_error(found, expected)
    print(f"worst error {error:.2e}")
    assert error <= BOUNDS[device]


@pytest.mark.parametrize(
    ("prompt", "raw"),
    [("The three primary colours are", True), ("Why is the sky blue? Is 3333+777 even?", False)],
    ids=["raw", "chat"],
)
def test_smollm2_gives_its_greedy_tokens(smollm2, prompt, raw):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    chat = [{"role": "user", "content": prompt}]
    framed = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt if raw else framed, return_tensors="pt")
    length = inputs.input_ids.shape[1]
    tokens = load(smollm2).generate(**inputs, max_new_tokens=64, do_sample=False)[0, length:]

    flags = ["--device", "cpu", "--temp", 0, "-n", 64, *(["--raw"] if raw else [])]
    answer = warpweld("run", smollm2, "-p", prompt, *flags)
    assert answer["prompt_tokens"] == length
    assert answer["tokens"] == tokens.tolist()
    assert answer["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
