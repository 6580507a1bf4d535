//! Which requests hold pages, and how a batch is shared among them.

use std::collections::VecDeque;
use std::mem::take;

use warpweld_core::{Capacity, PAGE_TOKENS};

use super::stream::Stream;
use super::{Event, Stats};
use crate::pages::PagePool;

/// The requests, in order of arrival: those that run came before all that wait.
pub(super) struct Scheduler {
    pub pool: PagePool,
    pub running: Vec<Stream>,
    pub waiting: VecDeque<Stream>,
    capacity: Capacity,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        let (running, waiting) = Default::default();
        Self { pool: PagePool::new(capacity.pages), running, waiting, capacity }
    }

    /// Gives each running stream pages for its pending tokens. Where there are none the newest
    /// streams give up theirs and wait again, so the oldest always gets on.
    pub fn make_room(&mut self, stats: &mut Stats) {
        let mut served = 0;
        while let Some(stream) = self.running.get_mut(served) {
            if self.pool.grow(&mut stream.pages, stream.tokens.len()) {
                served += 1;
            } else if let Some(mut newest) = self.running.pop() {
                self.pool.give_back(take(&mut newest.pages));
                newest.cached_tokens = 0;
                self.waiting.push_front(newest);
                stats.preemptions += 1;
            }
        }
    }

    /// Starts waiting streams for as long as the next one can run.
    pub fn admit(&mut self, stats: &mut Stats, events: &mut Vec<Event>) {
        while self.running.len() < self.capacity.sequences
            && let Some(mut next) = self.waiting.pop_front()
        {
            if !self.find_pages(&mut next) {
                return self.waiting.push_front(next);
            }
            if !std::mem::replace(&mut next.has_started, true) {
                stats.prompt_tokens += next.prompt_tokens as u64;
                stats.cached_tokens += next.cached_tokens as u64;
                events.push(Event::Started { id: next.id, cached_tokens: next.cached_tokens });
            }
            self.running.push(next);
        }
    }

    /// Gives `stream` its cached prefix and pages for the rest, unless it had better wait.
    fn find_pages(&mut self, stream: &mut Stream) -> bool {
        let (mut pages, cached_tokens) = self.pool.recall(stream.reusable());
        let next_page = stream.reusable().get(..cached_tokens + PAGE_TOKENS);
        let is_coming =
            |prefix| self.running.iter().any(|other| other.reusable().starts_with(prefix));
        // Each stream that will grow is left a page, or it would soon push this one out again.
        let growing = self.running.iter().filter(|other| other.pages.lacks(other.most_tokens) > 0);
        let starts = !next_page.is_some_and(is_coming)
            && pages.lacks(stream.tokens.len()) + growing.count() <= self.pool.free_pages()
            && self.pool.grow(&mut pages, stream.tokens.len());
        if starts {
            (stream.pages, stream.cached_tokens) = (pages, cached_tokens);
        } else {
            self.pool.give_back(pages);
        }
        starts
    }

    /// How many tokens, up to `most`, every running stream can get from this step. It takes the
    /// pages for them, and pre-empts nobody.
    pub fn reserve(&mut self, most: usize) -> usize {
        let tokens = self.running.iter().map(Stream::room_tokens).fold(most, usize::min).max(1);
        let grow = |stream: &mut Stream| {
            self.pool.grow(&mut stream.pages, stream.tokens.len() + tokens - 1)
        };
        if self.running.iter_mut().all(grow) { tokens } else { 1 }
    }

    /// The tokens that each running stream runs in the next pass: all of theirs for those that are
    /// answering, and what is left of the batch for the others' prompts, oldest first.
    pub fn shares(&self) -> Vec<usize> {
        let answering = self.running.iter().filter(|stream| stream.is_answering());
        let mut spare =
            self.capacity.batch_tokens - answering.map(Stream::pending_tokens).sum::<usize>();
        let share = |stream: &Stream| {
            if stream.is_answering() {
                return stream.pending_tokens();
            }
            let count = stream.ready_tokens().min(spare);
            spare -= count;
            count
        };
        self.running.iter().map(share).collect()
    }

    /// Drops the running streams that `is_over` picks. What they published stays in the cache.
    pub fn retire(&mut self, is_over: impl Fn(&Stream) -> bool) {
        for stream in self.running.extract_if(.., |stream| is_over(stream)) {
            self.pool.give_back(stream.pages);
        }
    }
}
