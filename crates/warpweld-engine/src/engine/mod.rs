//! The scheduler: requests go in, and each step runs one batch of them.

mod request;

use std::collections::VecDeque;

use warpweld_core::{Capacity, Program, Progress, Sequence, Span};
use warpweld_ops::Device;

use self::request::Stream;
pub use self::request::{Event, Finish, Request, RequestId};
use crate::pages::PagePool;
use crate::{Error, Limits, Model, Result};

/// The most tokens that one request gets from one step.
const MOST_TOKENS_A_STEP: usize = 32;

/// A model on a device, and the requests that it is working on.
///
/// Requests may come and go between any two steps. One starts when there are pages for its prompt
/// and its longest answer, in order of arrival, so a running request never waits for memory.
pub struct Engine {
    program: Box<dyn Program>,
    capacity: Capacity,
    vocabulary: usize,
    pool: PagePool,
    waiting: VecDeque<Stream>,
    /// In order of arrival, so streams that are answering come before those still in their prompts.
    running: Vec<Stream>,
    events: Vec<Event>,
    submitted: u64,
}

impl Engine {
    /// Loads `model` onto `device`. `progress` hears of each stretch of weights, in bytes.
    pub fn new(model: &Model, device: &Device, limits: Limits, progress: Progress) -> Result<Self> {
        let capacity = limits.capacity(device)?;
        let program = device.compile(model.plan(), model.weights(), capacity, progress)?;
        Ok(Self::with_program(program, capacity, model.plan().vocabulary))
    }

    fn with_program(program: Box<dyn Program>, capacity: Capacity, vocabulary: usize) -> Self {
        Self {
            program,
            capacity,
            vocabulary,
            pool: PagePool::new(capacity.pages),
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: Vec::new(),
            submitted: 0,
        }
    }

    /// The sizes that the engine was built for.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// The pages of the cache that no request holds.
    pub fn free_pages(&self) -> usize {
        self.pool.free_pages()
    }

    /// Whether every request has finished.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Queues a request, unless it could never run.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let id = RequestId(self.submitted);
        let stream = Stream::new(id, request, self.capacity.context_tokens, self.vocabulary)?;
        self.waiting.push_back(stream);
        self.submitted += 1;
        Ok(id)
    }

    /// Drops a request, if it has not finished, and takes its pages back.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|stream| stream.id != id);
        self.retire(|stream| stream.id == id);
    }

    /// Runs one batch: a token of each request that is answering, then as much of the others'
    /// prompts as fits. Returns what came of it.
    ///
    /// While every request is answering and none waits, a GPU may give each several tokens, some
    /// milliseconds' worth. How many depends on the work and never on the clock.
    ///
    /// An error ends every request that was running. Those that were waiting stay.
    pub fn step(&mut self) -> Result<&[Event]> {
        self.step_at_most(MOST_TOKENS_A_STEP)
    }

    /// A [`step`](Self::step) that gives no request more than `tokens` tokens, or than one.
    pub fn step_at_most(&mut self, tokens: usize) -> Result<&[Event]> {
        self.events.clear();
        self.admit();
        let outcome = self.run_batch(if self.waiting.is_empty() { tokens.max(1) } else { 1 });
        self.retire(|stream| stream.finish().is_some() || outcome.is_err());
        outcome.map(|()| &self.events[..])
    }

    /// Runs the batch that the next step will run, and returns when each step of the plan ran. No
    /// request advances.
    pub fn trace(&mut self) -> Result<Vec<Span>> {
        self.admit();
        Ok(self.program.trace(&next_batch(&self.running, self.capacity.batch_tokens, 1))?)
    }

    fn admit(&mut self) {
        while self.running.len() < self.capacity.sequences
            && let Some(next) = self.waiting.front_mut()
            && self.pool.grow(&mut next.pages, next.most_tokens)
        {
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn run_batch(&mut self, most_steps: usize) -> Result<()> {
        let steps = self.running.iter().map(Stream::most_steps).fold(most_steps, usize::min);
        let batch = next_batch(&self.running, self.capacity.batch_tokens, steps);
        if batch.is_empty() {
            return Ok(());
        }
        let shares: Vec<_> =
            batch.iter().map(|sequence| (sequence.tokens.len(), sequence.logit_rows > 0)).collect();
        let drawing = self.running.iter().zip(&shares).filter(|(_, (_, draws))| *draws);
        let draws: Vec<_> = drawing.map(|(stream, _)| stream.draw()).collect();
        let mut chosen = self.program.sample(&batch, &draws, steps)?.into_iter();
        for _ in 0..chosen.len().checked_div(draws.len()).unwrap_or(1) {
            for (stream, &(count, draws)) in self.running.iter_mut().zip(&shares) {
                let (id, token) = (stream.id, if draws { chosen.next() } else { None });
                // The device knows no end tokens, and may have run past one.
                if stream.finish().is_none() {
                    let token = token.map(|token| token.ok_or(Error::NotFinite)).transpose()?;
                    stream.advance(count, token);
                    self.events.extend(token.map(|token| Event::Token { id, token }));
                    self.events
                        .extend(stream.finish().map(|reason| Event::Finished { id, reason }));
                }
            }
        }
        Ok(())
    }

    fn retire(&mut self, is_over: impl Fn(&Stream) -> bool) {
        for stream in self.running.extract_if(.., |stream| is_over(stream)) {
            self.pool.give_back(stream.pages);
        }
    }
}

/// As many of the streams' pending tokens as fit in `budget`, in order.
fn next_batch(streams: &[Stream], mut budget: usize, steps: usize) -> Vec<Sequence<'_>> {
    let share = |stream| {
        let tokens = Stream::pending_tokens(stream).min(budget);
        budget -= tokens;
        (tokens > 0).then(|| stream.sequence(tokens, steps))
    };
    streams.iter().map_while(share).collect()
}

#[cfg(test)]
mod tests;
