//! A model's files, read as a plan, a tokenizer and a chat template.

mod gguf;
mod safetensors;

use std::path::Path;

use warpweld_core::{Plan, Weights};
use warpweld_formats::{ModelFiles, Progress, Source, Tensors};
use warpweld_text::{ChatTemplate, Tokenizer};

use crate::{CacheType, Error, Model, Result};

/// A model's files, in GGUF or safetensors.
///
/// Each part is read when it is asked for, so a file with only a vocabulary can still tokenize, and
/// a model that cannot run can still be described.
pub struct Pretrained(ModelFiles);

/// A [`Model`] without its weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outline {
    /// What it computes.
    pub plan: Plan,
    /// The size of its weights, once they are loaded on a GPU, which rewrites some types larger.
    pub weight_bytes: u64,
    /// Their size in its files, which is about what they take on the CPU.
    pub stored_weight_bytes: u64,
    /// The longest context that it was trained for.
    pub context_tokens: usize,
}

impl Pretrained {
    /// Opens a GGUF file, a folder of safetensors, or the Hugging Face Hub's `owner/name` or
    /// `owner/name:Q4_K_M`, which is downloaded unless it is cached.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Self::open_with_progress(model, &mut |_| {})
    }

    /// Like [`open`](Self::open), and tells `progress` how each download is going.
    pub fn open_with_progress(
        model: impl AsRef<Path>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        Ok(Self(ModelFiles::open(Source::parse(model)?.locate(progress)?)?))
    }

    /// The files themselves.
    pub fn files(&self) -> &ModelFiles {
        &self.0
    }

    /// The name of the model's architecture, supported or not.
    pub fn architecture(&self) -> Result<String> {
        match &self.0 {
            ModelFiles::Gguf(file) => Ok(gguf::architecture(file.metadata())?.into()),
            ModelFiles::Safetensors(folder) => safetensors::architecture(folder),
        }
    }

    /// The plan and its weights. A model that could not be run exactly is an error.
    pub fn model(&self) -> Result<Model> {
        match &self.0 {
            ModelFiles::Gguf(file) => gguf::model(file),
            ModelFiles::Safetensors(folder) => safetensors::model(folder),
        }
    }

    /// What the [`model`](Self::model) would be with this `cache`, or why there is none.
    pub fn outline(&self, cache: CacheType) -> Result<Outline> {
        let model = self.model()?.with_cache(cache)?;
        Ok(Outline {
            plan: model.plan().clone(),
            weight_bytes: model.weights().values().map(|it| it.carried_bytes() as u64).sum(),
            stored_weight_bytes: model.weight_bytes(),
            context_tokens: model.context_tokens(),
        })
    }

    /// Builds the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.0 {
            ModelFiles::Gguf(file) => gguf::tokenizer(file.metadata()),
            ModelFiles::Safetensors(folder) => safetensors::tokenizer(folder),
        }
    }

    /// Compiles the chat template. A model that has none gives [`Error::NoChatTemplate`].
    pub fn chat_template(&self) -> Result<ChatTemplate> {
        let source = match &self.0 {
            ModelFiles::Gguf(file) => gguf::chat_template(file.metadata())?,
            ModelFiles::Safetensors(folder) => safetensors::chat_template(folder)?,
        };
        Ok(ChatTemplate::new(&source.ok_or(Error::NoChatTemplate)?)?)
    }
}

/// Every tensor as a weight, but for those known to be unused. An unsupported type is an error.
fn weights(tensors: &Tensors, is_unused: impl Fn(&str) -> bool) -> Result<Weights> {
    let used = tensors.iter().filter(|tensor| !is_unused(tensor.name()));
    used.map(|tensor| Ok((tensor.name().into(), tensor.weight()?))).collect()
}

#[cfg(test)]
mod tests;
