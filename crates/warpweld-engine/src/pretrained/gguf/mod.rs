//! What GGUF's metadata means.

mod config;
mod keys;

use warpweld_formats::Gguf;
use warpweld_formats::gguf::Metadata;
use warpweld_text::{TokenKind, Tokenizer, Vocabulary};

use self::keys::Keys;
use crate::{Architecture, Error, Model, Result};

/// Blocks may be laid out otherwise in another version, under the same names.
const QUANTIZATION_VERSION: u32 = 2;

pub(super) fn architecture(metadata: &Metadata) -> Result<&str> {
    Ok(metadata.get("general.architecture")?)
}

pub(super) fn model(file: &Gguf) -> Result<Model> {
    let general = Keys { metadata: file.metadata(), prefix: "general" };
    if let Some(kind) = general.optional::<&str>("type")?.filter(|&kind| kind != "model") {
        return Err(Error::unsupported(format!("a GGUF file of the type {kind:?}"), "model"));
    }
    match general.optional("quantization_version")? {
        None | Some(QUANTIZATION_VERSION) => {}
        Some(other) => {
            return Err(Error::setting("quantization_version", other, QUANTIZATION_VERSION));
        }
    }
    let name = architecture(file.metadata())?;
    let architecture = Architecture::find(name, |known| std::slice::from_ref(&known.name))?;
    let keys = Keys { metadata: file.metadata(), prefix: name };
    let unused_layers = config::layers(&keys)?..keys.get("block_count")?;
    let mut weights = super::weights(file.tensors(), |name| {
        let layer = name.split('.').nth(1).and_then(|layer| layer.parse().ok());
        layer.is_some_and(|layer| unused_layers.contains(&layer))
    })?;
    Model::new(&config::read(architecture, &keys, &mut weights)?, weights)
}

pub(super) fn tokenizer(metadata: &Metadata) -> Result<Tokenizer> {
    let keys = Keys { metadata, prefix: "tokenizer.ggml" };
    let kinds: Vec<i32> = keys.optional("token_type")?.unwrap_or_default();
    let ends = ["eos_token_id", "eot_token_id", "eom_token_id"].map(|key| keys.optional(key));
    Ok(Tokenizer::from_vocabulary(&Vocabulary {
        model: keys.get("model")?,
        pre_tokenizer: keys.optional("pre")?,
        tokens: keys.get("tokens")?,
        kinds: kinds.into_iter().map(TokenKind::from_ggml).collect(),
        merges: keys.optional("merges")?.unwrap_or_default(),
        scores: keys.optional("scores")?.unwrap_or_default(),
        add_space_prefix: keys.optional("add_space_prefix")?,
        composes: keys.optional("normalizer.nfc")?.unwrap_or(false),
        bos: keys.optional("bos_token_id")?,
        add_bos: keys.optional("add_bos_token")?,
        ends: ends.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?,
    })?)
}

pub(super) fn chat_template(metadata: &Metadata) -> Result<Option<String>> {
    Ok(metadata.optional::<&str>("tokenizer.chat_template")?.map(String::from))
}
