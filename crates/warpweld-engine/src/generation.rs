//! One request's answer, as streamed text.

use warpweld_text::{Detokenizer, StopStrings, Tokenizer};

use crate::{Engine, Error, Event, Finish, Request, RequestId, Result};

/// Turns the events of one request into text.
#[derive(Clone, Debug)]
pub struct Answer {
    tokens: Vec<u32>,
    characters: Detokenizer,
    stops: StopStrings,
    finish: Option<Finish>,
}

impl Answer {
    /// An answer that ends before the first of `stops` to appear in it.
    pub fn new(stops: &[&str]) -> Result<Self> {
        let stops = StopStrings::new(stops.iter().copied())?;
        Ok(Self { tokens: Vec::new(), characters: Detokenizer::default(), stops, finish: None })
    }

    /// Takes the request's next event, and returns the text that is now certain.
    ///
    /// A stop string finishes the answer without the engine's knowing, so cancel the request then.
    /// Later events are ignored.
    pub fn push(&mut self, event: &Event, tokenizer: &Tokenizer) -> String {
        let mut text = String::new();
        if self.finish.is_some() {
            return text;
        }
        match *event {
            Event::Token { token, .. } => {
                self.tokens.push(token);
                if !tokenizer.is_end(token) {
                    text = self.stops.push(&self.characters.push(&tokenizer.token_bytes(token)));
                }
            }
            Event::Finished { reason, .. } => {
                text = self.stops.push(&self.characters.finish()) + &self.stops.finish();
                self.finish = Some(reason);
            }
            Event::Started { .. } | Event::Failed { .. } => {}
        }
        if self.stops.stopped() {
            self.finish = Some(Finish::Stop);
        }
        text
    }

    /// Every token generated so far, with any end token and those of a stop string.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Why the answer ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }
}

/// An iterator over the pieces of an answer: one, perhaps empty, for each step of the engine.
///
/// Dropping it cancels the request.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    id: RequestId,
    answer: Answer,
}

impl Engine {
    /// Answers one request on an idle engine, until its limit, one of the tokenizer's end tokens
    /// or one of `stops`. For many at once, use [`submit`](Self::submit) and [`step`](Self::step).
    pub fn generate<'a>(
        &'a mut self,
        tokenizer: &'a Tokenizer,
        mut request: Request,
        stops: &[&str],
    ) -> Result<Generation<'a>> {
        if !self.is_idle() {
            return Err(Error::Request("the engine is working on other requests".into()));
        }
        let answer = Answer::new(stops)?;
        request.end_tokens.extend(tokenizer.end_tokens());
        Ok(Generation { id: self.submit(request)?, engine: self, tokenizer, answer })
    }
}

impl Generation<'_> {
    /// The answer so far.
    pub fn answer(&self) -> &Answer {
        &self.answer
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.answer.finish.is_some() || self.engine.is_idle() {
            return None;
        }
        let text = |event| match event {
            Event::Failed { error, .. } if self.answer.finish.is_none() => Err(error),
            event => Ok(self.answer.push(&event, self.tokenizer)),
        };
        Some(self.engine.step().and_then(|events| events.into_iter().map(text).collect()))
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        self.engine.cancel(self.id);
    }
}
