//! What the engine is asked, what it answers, and how far a request has come.

use warpweld_core::Sequence;
use warpweld_core::sampling::Draw;

use crate::pages::PageTable;
use crate::{Error, Result, Sampling};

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
}

/// Names a request within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// Something that happened to a request in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The answer grew by a token, which may be an end token.
    Token {
        /// The request.
        id: RequestId,
        /// The token's id.
        token: u32,
    },
    /// The answer is whole. This is the request's last event.
    Finished {
        /// The request.
        id: RequestId,
        /// What ended it.
        reason: Finish,
    },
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

/// A request inside the engine.
pub(super) struct Stream {
    pub id: RequestId,
    /// The length at which it ends.
    pub most_tokens: usize,
    /// Empty until it starts to run.
    pub pages: PageTable,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    /// How many of those are in the cache.
    cached_tokens: usize,
    prompt_tokens: usize,
    sampling: Sampling,
    seed: u64,
    logit_bias: Vec<(u32, f32)>,
    end_tokens: Vec<u32>,
    finish: Option<Finish>,
}

impl Stream {
    pub fn new(
        id: RequestId,
        request: Request,
        context_tokens: usize,
        vocabulary: usize,
    ) -> Result<Self> {
        if let Some(token) = request.prompt.iter().find(|&&token| token as usize >= vocabulary) {
            let reason = format!("the prompt has token {token}, and the model only {vocabulary}");
            return Err(Error::Request(reason));
        }
        let stream = Self {
            id,
            most_tokens: request.most_tokens(context_tokens)?,
            pages: PageTable::default(),
            prompt_tokens: request.prompt.len(),
            tokens: request.prompt,
            cached_tokens: 0,
            sampling: request.sampling,
            seed: request.sampling.seed.unwrap_or_else(rand::random),
            logit_bias: request.logit_bias,
            end_tokens: request.end_tokens,
            finish: None,
        };
        stream.draw().check(vocabulary).map_err(|error| Error::Request(error.to_string()))?;
        Ok(stream)
    }

    /// The tokens that have yet to run: the rest of the prompt, or the token chosen last.
    pub fn pending_tokens(&self) -> usize {
        self.tokens.len() - self.cached_tokens
    }

    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// The steps that it could run back to back: the rest of its answer, once that has begun.
    pub fn most_steps(&self) -> usize {
        let is_answering = self.tokens.len() > self.prompt_tokens;
        if is_answering { self.most_tokens - self.tokens.len() } else { 1 }
    }

    /// The work of running the next `count` pending tokens, with pages for `steps` steps.
    pub fn sequence(&self, count: usize, steps: usize) -> Sequence<'_> {
        Sequence {
            tokens: &self.tokens[self.cached_tokens..][..count],
            position: self.cached_tokens,
            pages: self.pages.covering(self.cached_tokens + count + steps - 1),
            logit_rows: self.samples_after(count).into(),
        }
    }

    /// How its next token is chosen.
    pub fn draw(&self) -> Draw<'_> {
        let (logit_bias, history) = (&self.logit_bias, &self.tokens);
        Draw { settings: self.sampling, seed: self.seed, logit_bias, history }
    }

    /// Notes that `count` tokens ran, and the token chosen after them if they asked for one.
    pub fn advance(&mut self, count: usize, token: Option<u32>) {
        self.cached_tokens += count;
        let caught_up = self.pending_tokens() == 0;
        self.tokens.extend(token);
        if token.is_some_and(|token| self.end_tokens.contains(&token)) {
            self.finish = Some(Finish::Stop);
        } else if caught_up && self.tokens.len() == self.most_tokens {
            self.finish = Some(Finish::Length);
        }
    }

    fn samples_after(&self, count: usize) -> bool {
        count == self.pending_tokens() && self.tokens.len() < self.most_tokens
    }
}
