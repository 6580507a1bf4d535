//! The scheduler: requests go in, and each step runs one batch of them.

mod request;

use std::collections::VecDeque;

use warpweld_core::{Capacity, Program, Progress};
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

    fn admit(&mut self) {
        while self.running.len() < self.capacity.sequences
            && let Some(next) = self.waiting.front_mut()
            && self.pool.grow(&mut next.pages, next.most_tokens)
        {
            self.running.extend(self.waiting.pop_front());
        }
    }

    fn run_batch(&mut self) -> Result<()> {
        let mut budget = self.capacity.batch_tokens;
        let share = |stream: &Stream| {
            let tokens = stream.pending_tokens().min(budget);
            budget -= tokens;
            (tokens > 0).then_some(tokens)
        };
        let shares: Vec<usize> = self.running.iter().map_while(share).collect();
        if shares.is_empty() {
            return Ok(());
        }
        let scheduled = self.running.iter().zip(&shares);
        let batch: Vec<_> = scheduled.map(|(stream, &tokens)| stream.sequence(tokens)).collect();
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

#[cfg(test)]
mod tests;
