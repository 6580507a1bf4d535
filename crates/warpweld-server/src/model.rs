//! The model as requests meet it: everything but the engine.

use std::sync::OnceLock;

use warpweld_engine::{Engine, Error, Grammar, Grammars, Sampling};
use warpweld_text::{ChatTemplate, Dialect, Tokenizer};

use crate::protocol::unix_seconds;

/// What a server serves.
pub struct Served {
    /// The name in `/v1/models` and in answers.
    pub name: String,
    /// The model, loaded.
    pub engine: Engine,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// Its chat template. Without one, only text completions are served.
    pub template: Option<ChatTemplate>,
    /// The settings for what a request leaves unsaid.
    pub sampling: Sampling,
}

pub struct Model {
    pub name: String,
    pub loaded_at_seconds: u64,
    pub tokenizer: Tokenizer,
    pub sampling: Sampling,
    pub context_tokens: usize,
    pub vocabulary: usize,
    chat: Option<(ChatTemplate, Dialect)>,
    /// Indexing a large vocabulary takes a second, so it waits for the first request that needs it.
    grammars: OnceLock<Result<Grammars, String>>,
}

impl Served {
    pub(crate) fn split(self) -> (Model, Engine) {
        let Self { name, engine, tokenizer, template, sampling } = self;
        let dialect = template.as_ref().map(|template| Dialect::of(template, &tokenizer));
        let model = Model {
            name,
            loaded_at_seconds: unix_seconds(),
            tokenizer,
            sampling,
            context_tokens: engine.capacity().context_tokens,
            vocabulary: engine.vocabulary(),
            chat: template.zip(dialect),
            grammars: OnceLock::new(),
        };
        (model, engine)
    }
}

impl Model {
    pub fn chat(&self) -> Result<&(ChatTemplate, Dialect), Error> {
        self.chat.as_ref().ok_or(Error::NoChatTemplate)
    }

    pub fn grammar(&self, lark: &str) -> Result<Grammar, Error> {
        let index = || Grammars::new(&self.tokenizer, self.vocabulary).map_err(|e| e.to_string());
        self.grammars
            .get_or_init(index)
            .as_ref()
            .map_err(|e| Error::Request(e.clone()))?
            .compile(lark)
    }
}
