//! One of a request's answers, from the engine's events to text.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::Stream;
use futures_util::stream::try_unfold;
use tokio::sync::mpsc::Receiver;
use warpweld_engine::{Answer, Event, Finish, Logprobs};
use warpweld_text::{Calls, Part, ReplyParser, ToolCall};

use crate::error::{ApiError, Result};
use crate::routes::App;

/// The most events that are read at once, and go into one chunk of a stream.
const MOST_EVENTS: usize = 64;

/// What an answer grew by.
#[derive(Debug, Default)]
pub struct Update {
    /// Which of the request's answers.
    pub index: usize,
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
    /// The calls in earlier updates.
    pub earlier_calls: usize,
    pub logprobs: Vec<Scored>,
    /// Present in the last update.
    pub end: Option<End>,
}

/// A token with its log-probabilities.
#[derive(Debug)]
pub struct Scored {
    pub token: u32,
    pub logprobs: Logprobs,
    /// The characters of content before it.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    /// OpenAI's `finish_reason`.
    pub reason: &'static str,
    pub cached_tokens: usize,
    pub answer_tokens: usize,
}

impl Update {
    /// Adds the next update of the same answer.
    pub fn absorb(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.content += &next.content;
        self.calls.extend(next.calls);
        self.logprobs.extend(next.logprobs);
        self.end = next.end;
    }

    fn is_empty(&self) -> bool {
        let no_text = self.reasoning.is_empty() && self.content.is_empty();
        no_text && self.calls.is_empty() && self.logprobs.is_empty() && self.end.is_none()
    }
}

/// The state of reading one answer.
#[derive(Clone)]
pub struct Choice {
    answer: Answer,
    parser: ReplyParser,
    allowed_calls: Calls,
    calls: usize,
    content_characters: usize,
    cached_tokens: usize,
}

impl Choice {
    pub fn new(answer: Answer, parser: ReplyParser, allowed_calls: Calls) -> Self {
        Self { answer, parser, allowed_calls, calls: 0, content_characters: 0, cached_tokens: 0 }
    }

    /// The updates that `events` make. Ending or dropping the stream cancels the sequence.
    pub fn updates(
        self,
        index: usize,
        events: Receiver<Event>,
        app: Arc<App>,
        arrival: Instant,
    ) -> impl Stream<Item = Result<Update>> {
        try_unfold(Some((self, events, app)), move |reading| async move {
            let Some((mut choice, mut events, app)) = reading else { return Ok(None) };
            let mut update = Update { index, earlier_calls: choice.calls, ..Update::default() };
            let mut batch = Vec::new();
            while update.is_empty() {
                if events.recv_many(&mut batch, MOST_EVENTS).await == 0 {
                    app.worker.health.check()?;
                    let message = "the answer was dropped, because it was not being read";
                    return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
                }
                for event in batch.drain(..) {
                    if matches!(event, Event::Token { .. }) && choice.answer.tokens().is_empty() {
                        app.worker
                            .metrics
                            .first_token_seconds
                            .observe(arrival.elapsed().as_secs_f64());
                    }
                    choice.read(event, &app, &mut update)?;
                    if update.end.is_some() {
                        return Ok(Some((update, None)));
                    }
                }
            }
            Ok(Some((update, Some((choice, events, app)))))
        })
    }

    fn read(&mut self, event: Event, app: &App, update: &mut Update) -> Result<()> {
        let tokenizer = &app.model.tokenizer;
        let mut parts = self.parser.push(&self.answer.push(&event, tokenizer));
        match event {
            Event::Started { cached_tokens, .. } => self.cached_tokens = cached_tokens,
            Event::Token { token, logprobs: Some(logprobs), .. } if !tokenizer.is_end(token) => {
                update.logprobs.push(Scored { token, logprobs, offset: self.content_characters });
            }
            Event::Failed { error, .. } => return Err(error.into()),
            Event::Token { .. } | Event::Finished { .. } => {}
        }
        let mut finish = self.answer.finish();
        if finish.is_some() {
            parts.extend(self.parser.finish());
        }
        for part in parts {
            match part {
                Part::Reasoning(text) => update.reasoning += &text,
                Part::Content(text) => {
                    self.content_characters += text.chars().count();
                    update.content += &text;
                }
                Part::Call(call) => {
                    update.calls.push(call);
                    self.calls += 1;
                    if self.allowed_calls == Calls::One {
                        finish = Some(Finish::Stop);
                        break;
                    }
                }
            }
        }
        update.end = finish.map(|finish| End {
            reason: match finish {
                Finish::Length => "length",
                Finish::Stop if self.calls > 0 => "tool_calls",
                Finish::Stop => "stop",
            },
            cached_tokens: self.cached_tokens,
            answer_tokens: self.answer.tokens().len(),
        });
        Ok(())
    }
}
