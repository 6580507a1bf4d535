//! Causal attention over the paged cache.
//!
//! A *row* is one query head of one token. A task takes rows that share a sequence and a key head
//! through the cache a tile at a time, so keys and values are read once for them all. Decoding is
//! limited by memory, and prompts by the rate of multiply-adds.
//!
//! Positions are summed in fixed *spans*, which are then merged in order. When rows are too few to
//! keep the threads busy, each span is a task of its own, and the result is the same.

mod cache;
mod rope;
mod softmax;

use std::ops::Range;

use warpweld_core::Sequence;
use warpweld_core::plan::Heads;

pub use self::cache::Cache;
use self::cache::Side;
pub use self::rope::Rotations;
use self::softmax::Softmax;
use crate::lanes::{LANES, Lanes, Norm, runs, slabs};
use crate::matrix::dense;
use crate::memory::Disjoint;
use crate::pass::Pass;
use crate::pool::{Pool, Scratch};
use crate::simd::Simd;

const TASK_ROWS: usize = 32;
const SPAN_TOKENS: usize = 512;

/// The vectors to set aside for the states of spans that run as tasks.
pub const SPAN_STATE_VECTORS: usize = 1 << 16;

/// What is fixed about an attention step.
pub struct Attention {
    pub heads: Heads,
    pub scale: f32,
    /// For q and for k.
    pub head_norms: Option<[Norm; 2]>,
}

/// Rows that go through the cache together. They are numbered by token, then by query head.
struct Task<'a> {
    sequence: &'a Sequence<'a>,
    /// The index in the pass of the sequence's first token.
    first_token: usize,
    kv_head: usize,
    rows: Range<usize>,
}

/// An attention step at work on one pass.
pub struct Attending<'a, S> {
    pub simd: S,
    pub step: &'a Attention,
    pub pass: &'a Pass<'a>,
    pub rotations: &'a Rotations,
    /// The slabs of q, then those of k, then those of v.
    pub projections: &'a [Lanes],
}

impl<S: Simd> Attending<'_, S> {
    /// Reads one head of q (`part` is 0), k (1) or v (2), and normalises and rotates the first two.
    #[inline(always)]
    fn read_head(&self, part: usize, head: usize, token: usize, values: &mut [Lanes]) {
        let (heads, tokens) = (self.step.heads, self.pass.tokens.len());
        let first_slab: usize = heads.widths()[..part].iter().map(|&width| slabs(width)).sum();
        let start = first_slab * LANES + head * heads.dim;
        values[values.len() - 1] = [0.0; LANES];
        for [from, to] in runs(start..start + heads.dim, token, tokens) {
            values.as_flattened_mut()[to].copy_from_slice(&self.projections.as_flattened()[from]);
        }
        if part == 2 {
            return;
        }
        if let Some(norms) = &self.step.head_norms {
            let factor = norms[part].factor(values.iter());
            for (slab, values) in values.iter_mut().enumerate() {
                norms[part].apply(factor, slab, values);
            }
        }
        self.rotations.apply(token, values.as_flattened_mut());
    }

    /// Appends the pass's keys and values to the cache.
    pub fn append(&self, pool: &mut Pool, cache: &mut Cache) {
        cache.write(pool, |scratch, mut writer| {
            let [entry] = scratch.take([slabs(self.step.heads.dim)]);
            let part = if writer.side == Side::Keys { 1 } else { 2 };
            self.simd.vectorize(
                #[inline(always)]
                || {
                    for (token, sequence, position) in self.pass.places() {
                        self.read_head(part, writer.head, token, entry);
                        writer.store(sequence, position, entry);
                    }
                },
            );
        });
    }

    fn tasks(&self) -> Vec<Task<'_>> {
        let mut tasks = Vec::new();
        for kv_head in 0..self.step.heads.kv {
            for &(first_token, ref sequence) in &self.pass.sequences {
                let rows = sequence.tokens.len() * self.step.heads.group();
                // The last rows see the most, and long tasks are best started first.
                for start in (0..rows).step_by(TASK_ROWS).rev() {
                    let rows = start..rows.min(start + TASK_ROWS);
                    tasks.push(Task { sequence, first_token, kv_head, rows });
                }
            }
        }
        tasks
    }

    /// The token and the query head of a task's row.
    #[inline(always)]
    fn owner(&self, task: &Task, row: usize) -> (usize, usize) {
        let (row, group) = (task.rows.start + row, self.step.heads.group());
        (task.first_token + row / group, task.kv_head * group + row % group)
    }

    /// How many positions a task's row sees.
    #[inline(always)]
    fn seen(&self, task: &Task, row: usize) -> usize {
        task.sequence.position + self.owner(task, row).0 - task.first_token + 1
    }

    fn spans(&self, task: &Task) -> usize {
        self.seen(task, task.rows.len() - 1).div_ceil(SPAN_TOKENS)
    }

    /// Sets `queries` to a task's scaled rows, as `[slab][row]`.
    #[inline(always)]
    fn read_queries(&self, task: &Task, head: &mut [Lanes], queries: &mut [Lanes]) {
        for row in 0..task.rows.len() {
            let (token, query_head) = self.owner(task, row);
            self.read_head(0, query_head, token, head);
            for (query, values) in queries[row..].iter_mut().step_by(task.rows.len()).zip(&*head) {
                for (query, value) in query.iter_mut().zip(values) {
                    *query = value * self.step.scale;
                }
            }
        }
    }

    /// Sets `state` to the softmax of a task's rows over one span.
    #[inline(always)]
    fn attend_span(
        &self,
        cache: &Cache,
        task: &Task,
        span: usize,
        work: &mut Work,
        state: &mut [Lanes],
    ) {
        let rows = task.rows.len();
        let mut seen = [0; TASK_ROWS];
        (0..rows).for_each(|row| seen[row] = self.seen(task, row));
        let mut softmax = Softmax::new(state, rows);
        let end = seen[rows - 1].min((span + 1) * SPAN_TOKENS);
        for start in (span * SPAN_TOKENS..end).step_by(LANES) {
            let tile = |side| cache.tile(task.kv_head, side, task.sequence, start);
            work.scores.fill([0.0; LANES]);
            for (keys, queries) in tile(Side::Keys).iter().zip(work.queries.chunks_exact(rows)) {
                dense::multiply(self.simd, keys, queries, work.scores);
            }
            for (row, scores) in work.scores.iter_mut().enumerate() {
                softmax.weigh::<S>(row, scores, seen[row].saturating_sub(start));
            }
            // A weight of zero would not hide a NaN in a slot that is not yet written.
            let written = LANES.min(end - start);
            for (values, sums) in
                tile(Side::Values).iter().zip(softmax.outputs.chunks_exact_mut(rows))
            {
                dense::multiply(self.simd, &values[..written], work.scores, sums);
            }
        }
    }

    /// Sets `inner` to each query's attention over the cache, which must hold the pass.
    pub fn attend(
        &self,
        pool: &mut Pool,
        cache: &Cache,
        span_states: &mut [Lanes],
        inner: &mut [Lanes],
    ) {
        let (simd, tasks, tokens) = (self.simd, self.tasks(), self.pass.tokens.len());
        let (dim, slabs) = (self.step.heads.dim, slabs(self.step.heads.dim));
        let most = |count: &dyn Fn(&Task) -> usize| tasks.iter().map(count).max().unwrap_or(0);
        let spans = most(&|task| self.spans(task));
        let stride = Softmax::vectors(most(&|task| task.rows.len()), slabs);
        let split = spans > 1 && tasks.len() < 4 * pool.threads();
        let mut span_states = span_states.get_mut(..tasks.len() * spans * stride).filter(|_| split);
        if let Some(states) = &mut span_states {
            pool.for_chunks(states, stride, |scratch, index, state| {
                let task = &tasks[index / spans];
                let mut work = Work::new(scratch, task.rows.len(), slabs).0;
                let state = &mut state[..Softmax::vectors(task.rows.len(), slabs)];
                simd.vectorize(
                    #[inline(always)]
                    || {
                        self.read_queries(task, work.head, work.queries);
                        self.attend_span(cache, task, index % spans, &mut work, state);
                    },
                );
            });
        }
        // The lanes past the last head are read too, by weights of zero.
        let last_slab = inner.len() - tokens;
        inner[last_slab..].fill([0.0; LANES]);
        let inner = Disjoint::new(inner.as_flattened_mut());
        pool.for_each(tasks.len(), |scratch, index| {
            let (task, rows) = (&tasks[index], tasks[index].rows.len());
            let (mut work, [merged, state]) = Work::new(scratch, rows, slabs);
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut softmax = Softmax::new(merged, rows);
                    if let Some(states) = &span_states {
                        for span in 0..self.spans(task) {
                            softmax.merge::<S>(&states[(index * spans + span) * stride..]);
                        }
                    } else {
                        self.read_queries(task, work.head, work.queries);
                        for span in 0..self.spans(task) {
                            self.attend_span(cache, task, span, &mut work, state);
                            softmax.merge::<S>(state);
                        }
                    }
                    for row in 0..rows {
                        softmax.finish(row, work.head);
                        let (token, head) = self.owner(task, row);
                        for [to, from] in runs(head * dim..(head + 1) * dim, token, tokens) {
                            // SAFETY: each head of each token is a row of just one task.
                            unsafe { inner.part(to) }
                                .copy_from_slice(&work.head.as_flattened()[from]);
                        }
                    }
                },
            );
        });
    }
}

/// A task's working memory.
struct Work<'a> {
    head: &'a mut [Lanes],
    queries: &'a mut [Lanes],
    scores: &'a mut [Lanes],
}

impl<'a> Work<'a> {
    /// Also gives room for two softmax states.
    fn new(scratch: &'a mut Scratch, rows: usize, slabs: usize) -> (Self, [&'a mut [Lanes]; 2]) {
        let state = Softmax::vectors(rows, slabs);
        let [head, queries, scores, first, second] =
            scratch.take([slabs, slabs * rows, rows, state, state]);
        (Self { head, queries, scores }, [first, second])
    }
}
