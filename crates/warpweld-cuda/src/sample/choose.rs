//! Choosing a row's token, in one block. Latency limits it.
//!
//! The peaks give a bar that every survivor reaches. Nearly always few logits reach it, and they are
//! ranked in shared memory. Otherwise the block falls back on [passes over the row](super::sweep).
//! No sum depends on the order in which threads arrive, so the token is the same in every run.

use warpweld_ptx::prelude::*;

use super::block::{Block, List, THREADS};
use super::peaks::CELLS;
use super::row::{Row, odds};
use super::{NO_TOKEN, SampleArgs, key};
use crate::runtime::KernelSpec;

/// The peaks are joined into this many ridges, few enough to compare each with every other.
const RIDGES: u32 = 128;
/// The largest top-k for which the ridges give a close bar.
const RIDGE_TOP_K: u32 = RIDGES * 3 / 4;

/// The kernel. It has a block for each row; any further blocks unwrite the welded kernel's outputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Choose {
    pub vocabulary: u32,
}

impl KernelSpec for Choose {
    type Args = SampleArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(Entry::new("sample_choose", target, THREADS), |args: SampleArgs<Traced>| {
            let (index, rows) = (block_index(Axis::X), args.row_count);
            let unwrite = || {
                wait_for_previous_launch();
                args.unwrite.run(index - rows, grid_blocks(Axis::X) - rows);
            };
            if_else(index.lt(rows), || self.run(&args, index), unwrite);
        })
    }
}

impl Choose {
    fn run(&self, args: &SampleArgs<Traced>, index: Val<u32>) {
        let shared = &mut SharedMemory::new();
        let (block, cells, keys) = (Block::new(shared), List::new(shared), List::new(shared));
        let (row, ridges) = ((args.rows + index).load(), shared.allocate::<f32>(RIDGES));
        let continues = block.thread.eq(0) & (row.step + 1).lt(row.steps);
        let next = args.table.next_place(continues, index);
        wait_for_previous_launch();

        let peak = |first: u32| {
            let cell = block.thread + first;
            ((args.peaks + index * CELLS + cell).load(), cell)
        };
        let peaks: Vec<_> = (0..CELLS).step_by(THREADS as usize).map(peak).collect();
        let highest = peaks.iter().fold(peaks[0].0, |highest, &(peak, _)| highest.max(peak));
        let width = THREADS / RIDGES;
        let join = |ridge: Val<f32>, bit: u32| ridge.max(ridge.shuffle_xor(1u32 << bit));
        let ridge = (0..width.ilog2()).fold(highest, join);
        (ridges + block.thread / width).store_if((block.thread % width).eq(0), ridge);
        let top = block.max(highest);

        let token = Var::<u32>::new(NO_TOKEN);
        when(top.abs().lt(f32::INFINITY), || {
            let logits = args.logits + index.mul_wide(self.vocabulary);
            let choice = Choice { block, row, logits, vocabulary: self.vocabulary, top };
            let bar = choice.bar(ridges, &peaks);
            peaks.iter().for_each(|&(peak, cell)| cells.push_if(peak.ge(bar), cell));
            if_else(
                choice.gather(cells, bar, keys),
                || token.set(choice.among(keys, shared.allocate(THREADS))),
                || token.set(choice.sweep(bar)),
            );
        });

        let token = token.get();
        when(block.thread.eq(0), || args.chosen_at(row.step, index).store(token));
        when(continues, || {
            (args.rows + index).cast::<u32>().store(row.step + 1);
            args.table.feed(index, select(token.eq(NO_TOKEN), 0u32, token), next);
        });
    }
}

/// A row whose largest logit, `top`, is finite.
pub struct Choice {
    pub block: Block,
    pub row: Row<Traced>,
    pub logits: Ptr<Global, f32>,
    pub vocabulary: u32,
    pub top: Val<f32>,
}

impl Choice {
    /// A finite number below which no logit bears on the choice.
    fn bar(&self, ridges: Ptr<Shared, f32>, peaks: &[(Val<f32>, Val<u32>)]) -> Val<f32> {
        let Self { block, row, top, .. } = *self;
        let bar = Var::<f32>::new(f32::MIN);
        when(row.top_k.le(RIDGE_TOP_K) & block.thread.lt(RIDGES), || {
            let own = (ridges + block.thread).load();
            let others = (0..RIDGES).step_by(4).flat_map(|first| (ridges + first).load_n::<4>());
            let reaching =
                others.fold(Val::from(0u32), |count, other| count + other.ge(own).cast::<u32>());
            bar.set(select(reaching.ge(row.top_k), own.max(f32::MIN), f32::MIN));
        });
        bar.set(block.max(bar.get()));
        when(row.top_k.gt(RIDGE_TOP_K) & row.top_k.lt(CELLS.min(self.vocabulary)), || {
            let reaching = |cut: Val<u64>| {
                let each = peaks.iter().map(|&(peak, cell)| key::of(peak, cell).ge(cut));
                block.sum(each.fold(Val::from(0u32), |count, is| count + is.cast::<u32>()))
            };
            bar.set(key::number(key::cut([bar.get(), top], row.top_k, reaching)));
        });
        // Top-p counts the tokens that min-p drops.
        select(row.has_top_p(), bar.get(), bar.get().max(row.floor(top)))
    }

    /// Lists the keys of the logits in `cells` that reach `bar`, and tells whether they all fit.
    fn gather(&self, cells: List<u32>, bar: Val<f32>, keys: List<u64>) -> Val<bool> {
        sync_block();
        let (count, depth) = (cells.count.load(), self.vocabulary.div_ceil(CELLS));
        let fit = count.le(THREADS);
        for_range_rolled(self.block.thread, select(fit, count * depth, 0u32), THREADS, |item| {
            let token = (cells.items + item / depth).load() + item % depth * CELLS;
            let logit = self.logit(token);
            keys.push_if(logit.ge(bar), key::of(logit, token));
        });
        sync_block();
        fit & keys.count.load().le(THREADS)
    }

    /// Chooses among the listed keys, with a thread for each. `ranked` is scratch.
    fn among(&self, keys: List<u64>, ranked: Ptr<Shared, f32>) -> Val<u32> {
        let Self { block, row, top, .. } = *self;
        let count = keys.count.load();
        let is_listed = block.thread.lt(count);
        let own = (keys.items + block.thread).load_if(is_listed, 0u64);
        let (logit, rank) = (key::number(own), Var::<u32>::new(0u32));
        when(is_listed, || {
            for_range(0u32, count, 1u32, |other| {
                rank.update(|rank| rank + (keys.items + other).load().gt(own).cast::<u32>());
            });
            (ranked + rank.get()).store(odds(logit, top));
        });
        sync_block();
        let (rank, ticket) = (rank.get(), Var::<u64>::new(0u64));
        when(is_listed & rank.lt(row.top_k) & logit.ge(row.floor(top)), || {
            let [above, total] = Var::<f32>::array(0f32);
            for_range(0u32, count.min(row.top_k), 1u32, |other| {
                above.update(|above| select(other.eq(rank), total.get(), above));
                total.update(|total| total + (ranked + other).load());
            });
            let is_kept = row.is_in_nucleus(above.get(), total.get());
            ticket.set(select(is_kept, row.ticket(logit, top, key::token(own)), 0u64));
        });
        key::token(block.max(ticket.get()))
    }

    /// A token's logit, or −∞ past the end of the row.
    pub fn logit(&self, token: Val<u32>) -> Val<f32> {
        (self.logits + token).load_if(token.lt(self.vocabulary), f32::NEG_INFINITY)
    }
}
