//! `--draft`: where guesses come from.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use warpweld::{Draft, Model, Pretrained};

use crate::model::ModelArg;

/// Text of several kinds. Comparing two tokenizers on it is enough, since a draft model's mistakes
/// only cost time.
const SAMPLE: &str = "The 12,345 quick foxes' naïve 答え:\n\tfn main() {}";

#[derive(clap::Args)]
pub struct DraftArg {
    /// Guess tokens ahead, with a smaller model of the same family, or with `ngram` from
    /// repetitions in the text. Answers come sooner, and are otherwise the same
    #[arg(long, value_name = "MODEL|ngram", alias = "model-draft")]
    draft: Option<PathBuf>,
}

/// What `--draft` named, opened.
pub enum DraftSource {
    Ngram,
    Model(Model),
}

impl DraftArg {
    /// Opens the draft for the model in `main`.
    pub fn open(&self, main: &Pretrained) -> Result<Option<DraftSource>> {
        let Some(name) = self.draft.clone() else { return Ok(None) };
        if name.as_os_str().eq_ignore_ascii_case("ngram") {
            return Ok(Some(DraftSource::Ngram));
        }
        let files = ModelArg { name }.open()?;
        let ids = |files: &Pretrained| anyhow::Ok(files.tokenizer()?.encode_text(SAMPLE)?);
        ensure!(
            ids(&files)? == ids(main)?,
            "the draft model has another tokenizer than the model; take one of the same family"
        );
        Ok(Some(DraftSource::Model(files.model()?)))
    }
}

impl DraftSource {
    pub fn as_draft(&self) -> Draft<'_> {
        match self {
            Self::Ngram => Draft::Ngram,
            Self::Model(model) => Draft::Model(model),
        }
    }
}
