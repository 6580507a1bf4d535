//! GGUF, safetensors and Hugging Face Hub access for Warpweld.
