//! What the engine is asked, and what it answers.

use warpweld_core::sampling::Draw;

use crate::{Error, Grammar, Logprobs, Result, Sampling};

/// A prompt to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt's token ids, at least one.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. The context limits them too.
    pub max_tokens: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Tokens, and what is added to their logits. −∞ rules a token out.
    pub logit_bias: Vec<(u32, f32)>,
    /// Tokens that end the answer.
    pub end_tokens: Vec<u32>,
    /// What the answer must match. It needs the tokenizer's end tokens in `end_tokens`.
    pub grammar: Option<Grammar>,
    /// Asks for each token's [`Logprobs`], with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Whether it uses what earlier requests left in the cache, and leaves its own tokens there.
    pub shares_cache: bool,
}

impl Request {
    /// Continues `prompt` until the context is full, with the default sampling.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            max_tokens: usize::MAX,
            sampling: Sampling::DEFAULT,
            logit_bias: Vec::new(),
            end_tokens: Vec::new(),
            grammar: None,
            logprobs: None,
            shares_cache: true,
        }
    }

    /// The tokens of the prompt and its longest answer in a context of `context_tokens`.
    ///
    /// Fails if the prompt is empty, or leaves no room for an answer.
    pub fn most_tokens(&self, context_tokens: usize) -> Result<usize> {
        let prompt_tokens = self.prompt.len();
        if prompt_tokens == 0 {
            return Err(Error::Request("the prompt is empty".into()));
        }
        if prompt_tokens + self.max_tokens.min(1) > context_tokens {
            return Err(Error::PromptTooLong { prompt_tokens, context_tokens });
        }
        Ok(prompt_tokens.saturating_add(self.max_tokens).min(context_tokens))
    }

    /// Checks that an engine with this context and vocabulary would take the request.
    pub fn check(&self, context_tokens: usize, vocabulary: usize) -> Result<()> {
        if let Some(token) = self.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            let reason = format!("the prompt has token {token}, and the model only {vocabulary}");
            return Err(Error::Request(reason));
        }
        if let Some(count) = self.logprobs.filter(|&count| count > Logprobs::MOST_TOP) {
            let most = Logprobs::MOST_TOP;
            return Err(Error::Request(format!("there can be {most} top logprobs, not {count}")));
        }
        self.most_tokens(context_tokens)?;
        self.draw(0, &self.prompt)
            .check(vocabulary)
            .map_err(|error| Error::Request(error.to_string()))
    }

    /// How the token after `history` is chosen.
    pub(super) fn draw<'a>(&'a self, seed: u64, history: &'a [u32]) -> Draw<'a> {
        Draw { settings: self.sampling, seed, logit_bias: &self.logit_bias, history }
    }
}

/// Names a request within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Something that happened to a request in a step.
#[derive(Debug)]
pub enum Event {
    /// It left the queue for the first time.
    Started {
        /// The request.
        id: RequestId,
        /// The tokens of its prompt that were in the cache already.
        cached_tokens: usize,
    },
    /// The answer grew by a token, which may be an end token.
    Token {
        /// The request.
        id: RequestId,
        /// The token's id.
        token: u32,
        /// Present if the request asked for them.
        logprobs: Option<Logprobs>,
    },
    /// The answer is whole.
    Finished {
        /// The request.
        id: RequestId,
        /// What ended it.
        reason: Finish,
    },
    /// No next token could be chosen. Other requests go on.
    Failed {
        /// The request.
        id: RequestId,
        /// The cause.
        error: Error,
    },
}

impl Event {
    /// The request that it happened to.
    pub fn id(&self) -> RequestId {
        let (Self::Started { id, .. }
        | Self::Token { id, .. }
        | Self::Finished { id, .. }
        | Self::Failed { id, .. }) = self;
        *id
    }

    /// Whether the request has left the engine with it.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished { .. } | Self::Failed { .. })
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// The model wrote an end token or a stop string.
    Stop,
    /// The answer reached its most tokens, or the end of the context.
    Length,
}
