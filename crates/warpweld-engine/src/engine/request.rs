//! What the engine is asked, what it answers, and how far a request has come.

use warpweld_core::Sequence;

use crate::pages::PageTable;
use crate::{Error, Result, Sampler, Sampling};

/// A prompt to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt's token ids, at least one.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. The context limits them too.
    pub max_tokens: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// Tokens that end the answer.
    pub end_tokens: Vec<u32>,
}

impl Request {
    /// Continues `prompt` until the context is full, with the default sampling.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self { prompt, max_tokens: usize::MAX, sampling: Sampling::DEFAULT, end_tokens: Vec::new() }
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
    sampler: Sampler,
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
        Ok(Self {
            id,
            most_tokens: request.most_tokens(context_tokens)?,
            pages: PageTable::default(),
            tokens: request.prompt,
            cached_tokens: 0,
            sampler: Sampler::new(request.sampling)?,
            end_tokens: request.end_tokens,
            finish: None,
        })
    }

    /// The tokens that have yet to run: the rest of the prompt, or the token chosen last.
    pub fn pending_tokens(&self) -> usize {
        self.tokens.len() - self.cached_tokens
    }

    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// The work of running the next `count` pending tokens.
    pub fn sequence(&self, count: usize) -> Sequence<'_> {
        Sequence {
            tokens: &self.tokens[self.cached_tokens..][..count],
            position: self.cached_tokens,
            pages: self.pages.covering(self.cached_tokens + count),
            logit_rows: self.samples_after(count).into(),
        }
    }

    /// Notes that `count` tokens ran. If they asked for logits, takes the next of `rows` and
    /// returns the token chosen from it.
    pub fn advance<'a>(
        &mut self,
        count: usize,
        rows: &mut impl Iterator<Item = &'a [f32]>,
    ) -> Result<Option<u32>> {
        let row = self.samples_after(count).then(|| rows.next().unwrap_or_default());
        let token = row.map(|logits| self.sampler.sample(logits)).transpose()?;
        self.cached_tokens += count;
        let caught_up = self.pending_tokens() == 0;
        self.tokens.extend(token);
        if token.is_some_and(|token| self.end_tokens.contains(&token)) {
            self.finish = Some(Finish::Stop);
        } else if caught_up && self.tokens.len() == self.most_tokens {
            self.finish = Some(Finish::Length);
        }
        Ok(token)
    }

    fn samples_after(&self, count: usize) -> bool {
        count == self.pending_tokens() && self.tokens.len() < self.most_tokens
    }
}
