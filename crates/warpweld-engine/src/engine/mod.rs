//! The scheduler: requests go in, and each step runs one batch of them.

mod request;

use std::collections::VecDeque;

use warpweld_core::{Capacity, Program, Progress, Sequence, Span};
use warpweld_ops::Device;

use self::request::Stream;
pub use self::request::{Event, Finish, Request, RequestId};
use crate::pages::PagePool;
use crate::{Limits, Model, Result};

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
    /// An error ends every request that was running. Those that were waiting stay.
    pub fn step(&mut self) -> Result<&[Event]> {
        self.events.clear();
        self.admit();
        let outcome = self.run_batch();
        self.retire(|stream| stream.finish().is_some() || outcome.is_err());
        outcome.map(|()| &self.events[..])
    }

    /// Runs the batch that the next step will run, and returns when each step of the plan ran. No
    /// request advances.
    pub fn trace(&mut self) -> Result<Vec<Span>> {
        self.admit();
        Ok(self.program.trace(&next_batch(&self.running, self.capacity.batch_tokens))?)
    }

    fn admit(&mut self) {
        while self.running.len() < self.capacity.sequences
            && let Some(next) = self.waiting.front_mut()
            && self.pool.grow(&mut next.pages, next.most_tokens)
        {
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn run_batch(&mut self) -> Result<()> {
        let batch = next_batch(&self.running, self.capacity.batch_tokens);
        if batch.is_empty() {
            return Ok(());
        }
        let shares: Vec<_> = batch.iter().map(|sequence| sequence.tokens.len()).collect();
        let mut rows = self.program.forward(&batch)?.chunks_exact(self.vocabulary);
        for (stream, tokens) in self.running.iter_mut().zip(shares) {
            let id = stream.id;
            let token = stream.advance(tokens, &mut rows)?;
            self.events.extend(token.map(|token| Event::Token { id, token }));
            self.events.extend(stream.finish().map(|reason| Event::Finished { id, reason }));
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
fn next_batch(streams: &[Stream], mut budget: usize) -> Vec<Sequence<'_>> {
    let share = |stream| {
        let tokens = Stream::pending_tokens(stream).min(budget);
        budget -= tokens;
        (tokens > 0).then(|| stream.sequence(tokens))
    };
    streams.iter().map_while(share).collect()
}

#[cfg(test)]
mod tests;
