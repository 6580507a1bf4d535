//! Moves a run of slots to the start of each head of the cache.
//!
//! The two runs may overlap, so a block owns a narrow strip of one head's columns and walks up it: it
//! loads a stretch of slots, waits for all its threads, and stores them lower down.

use warpweld_core::Result;
use warpweld_core::op::Compaction;
use warpweld_ptx::prelude::*;

use super::queue::{Queue, begin, entry};
use super::view::{Format, Strided, View, widest};
use crate::runtime::KernelSpec;

const THREADS: u32 = 512;
/// The vectors across a strip.
const STRIP_VECTORS: u32 = 2;
/// The slots that a thread has in hand.
const THREAD_SLOTS: u32 = 8;

pub fn queue(queue: &mut Queue, op: &Compaction) -> Result<()> {
    let views = op.caches.each_ref().map(View::from);
    let [pages, heads, _, dim] = views[0].sizes();
    let width = widest(views[0].dtype, dim);
    let strips = dim.div_ceil((STRIP_VECTORS * width) as usize);
    let args = CompactionArgs {
        caches: views.map(|view| view.strided()),
        heads: heads as u32,
        strips: strips as u32,
        dim: dim as u32,
        source: op.source as u32,
        count: op.count as u32,
    };
    let kernel = CompactionKernel { formats: views.map(|view| view.format(width)), width };
    queue.launch(&kernel, 2 * pages * heads * strips, &args)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct CompactionKernel {
    formats: [Format; 2],
    width: u32,
}

record! {
    struct CompactionArgs { caches: [Strided; 2], heads: u32, strips: u32, dim: u32, source: u32, count: u32 }
}

impl KernelSpec for CompactionKernel {
    type Args = CompactionArgs;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(entry("compaction", target, THREADS, 128), |args: CompactionArgs<Traced>| {
            let (block, thread) = (block_index(Axis::X), thread_index());
            let (strip, head) = (block / 2 % args.strips, block / 2 / args.strips);
            let (page, head) = (head / args.heads, head % args.heads);
            let column = (strip * STRIP_VECTORS + thread % STRIP_VECTORS) * self.width;
            let across = THREADS / STRIP_VECTORS;
            begin();
            for (side, (cache, format)) in (0..).zip(args.caches.iter().zip(self.formats)) {
                let line = |slot| cache.line(format, [page, head, slot]);
                let walk = |first: Val<u32>| {
                    let load = |turn| {
                        let slot = first + thread / STRIP_VECTORS + turn * across;
                        let has = slot.lt(args.count) & column.lt(args.dim);
                        (has, slot, line(args.source + slot).load(has, column, self.width))
                    };
                    let loaded: Vec<_> = (0..THREAD_SLOTS).map(load).collect();
                    sync_block();
                    loaded
                        .iter()
                        .for_each(|(has, slot, vector)| line(*slot).store(*has, column, vector));
                };
                when((block % 2).eq(side), || {
                    for_range_rolled(0u32, args.count, THREAD_SLOTS * across, walk)
                });
            }
        })
    }
}
