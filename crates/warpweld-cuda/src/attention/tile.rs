//! Rows of f16 heads, laid out for the tensor cores.
//!
//! A row is cut into *chunks* of 16 bytes, and the same chunk of eight rows lies together:
//! `[row / 8][chunk][row % 8]`. Each 8×8 matrix that `ldmatrix` reads is then 128 adjacent bytes, so
//! no head size needs padding or a swizzle to avoid bank conflicts, and every matrix is at a constant
//! offset from one address. The cache has the same layout, so copies from it are linear.

use warpweld_ptx::prelude::*;

/// The values in a chunk.
pub const CHUNK_VALUES: u32 = 8;
/// The rows of an `mma`'s A operand, and the depth of its product.
pub const MMA_SIDE: u32 = 16;

/// How many chunks a thread holds at once where it must copy through its registers.
const STAGED_CHUNKS: usize = 4;

/// Rows of `dim` values.
#[derive(Clone, Copy)]
pub struct Tile<S: Space> {
    pub start: Ptr<S, f16>,
    pub dim: u32,
}

impl<S: Space> Tile<S> {
    pub fn chunk(self, row: impl Into<Val<u32>>, chunk: impl Into<Val<u32>>) -> Ptr<S, F16x2> {
        let row: Val<u32> = row.into();
        (self.start + (row / 8 * self.dim + chunk.into() * 8 + row % 8) * CHUNK_VALUES).cast()
    }

    /// The rows from `first` on, which is a multiple of 8.
    pub fn skip(self, first: impl Into<Val<u32>>) -> Self {
        Self { start: self.start + first.into() * self.dim, ..self }
    }
}

impl Tile<Shared> {
    pub fn allocate(scratch: &mut SharedMemory, rows: u32, dim: u32) -> Self {
        Self { start: scratch.allocate_aligned(rows * dim, 128), dim }
    }
}

/// Room in shared memory for the keys and values of several stretches of a context.
#[derive(Clone, Copy)]
pub struct Slots {
    pub rows: Tile<Shared>,
    /// The positions in each slot.
    pub tokens: u32,
}

impl Slots {
    pub fn allocate(scratch: &mut SharedMemory, slots: u32, tokens: u32, dim: u32) -> Self {
        Self { rows: Tile::allocate(scratch, slots * 2 * tokens, dim), tokens }
    }

    /// A slot's keys, and its values, which follow them.
    pub fn slot(self, slot: Val<u32>) -> [Tile<Shared>; 2] {
        let keys = self.rows.skip(slot * (2 * self.tokens));
        [keys, keys.skip(self.tokens)]
    }

    /// Starts to fill a slot. Given `present`, the positions from that one on are not read, and
    /// arrive as zeros.
    pub fn fetch(
        self,
        copier: Copier,
        slot: Val<u32>,
        from: [Tile<Global>; 2],
        present: Option<Val<u32>>,
    ) {
        for (to, from) in self.slot(slot).into_iter().zip(from) {
            copier.copy(to, from, self.tokens, present);
        }
    }
}

/// Threads that copy tiles to shared memory together, asynchronously where the target can.
#[derive(Clone, Copy)]
pub struct Copier {
    pub thread: Val<u32>,
    /// A multiple of 8 that divides the chunks of each copy.
    pub threads: u32,
    pub eviction: Eviction,
}

impl Copier {
    fn copy(self, to: Tile<Shared>, from: Tile<Global>, rows: u32, present: Option<Val<u32>>) {
        // A thread's chunks all have the same `row % 8`, so one bound tells which are present.
        let end = |present: Val<u32>| (present + 7 - self.thread % 8) / 8 * to.dim;
        let ahead = present.map(|present| (end(present) - self.thread).bitcast::<i32>());
        let chunks: Vec<_> = (0..rows * to.dim / CHUNK_VALUES)
            .step_by(self.threads as usize)
            .map(|first| {
                let chunk = self.thread + first;
                let present = ahead.map_or(true.into(), |ahead| ahead.gt(first as i32));
                (to.start + chunk * CHUNK_VALUES, from.start + chunk * CHUNK_VALUES, present)
            })
            .collect();
        if Self::asynchronous() {
            chunks.into_iter().for_each(|(to, from, present)| {
                copy_async_evicting(to, from, present, self.eviction)
            });
            return;
        }
        for batch in chunks.chunks(STAGED_CHUNKS) {
            let staged: Vec<[Val<u32>; 4]> =
                batch.iter().map(|&(_, from, present)| from.cast().load_n_if(present, 0)).collect();
            batch.iter().zip(staged).for_each(|((to, ..), words)| to.cast().store_n(words));
        }
    }

    /// Closes a group of copies, which may be empty.
    pub fn commit(self) {
        if Self::asynchronous() {
            commit_copies();
        }
    }

    /// Waits for all of this thread's groups but the newest `pending_groups`.
    pub fn wait(self, pending_groups: u32) {
        if Self::asynchronous() {
            wait_copies(pending_groups);
        }
    }

    fn asynchronous() -> bool {
        target().has(Feature::AsyncCopy)
    }
}
