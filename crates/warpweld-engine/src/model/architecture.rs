//! What sets one family of models apart from another.

use warpweld_core::plan::Pairing;

use crate::{Error, Result};

/// A family of models. Sizes, biases and tied embeddings vary within a family, and come from its
/// files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// GGUF's `general.architecture`, and the `model_type` of `config.json`.
    pub name: &'static str,
    /// Whether each head of q and k is normalised.
    pub head_norms: bool,
    /// How rope pairs values in a GGUF file. In safetensors it is always by halves, and llama.cpp's
    /// converter reorders the rows of q and k for some families.
    pub gguf_pairing: Pairing,
}

impl Architecture {
    /// Every supported family.
    pub const ALL: &[Self] = &[
        Self { name: "llama", head_norms: false, gguf_pairing: Pairing::Adjacent },
        Self { name: "qwen2", head_norms: false, gguf_pairing: Pairing::Halves },
        Self { name: "qwen3", head_norms: true, gguf_pairing: Pairing::Halves },
    ];

    pub(crate) fn named(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|known| known.name == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|known| known.name).collect();
            Error::unsupported(format!("the architecture {name:?}"), known.join(", "))
        })
    }
}
