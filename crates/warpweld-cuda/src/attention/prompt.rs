//! Causal flash attention for runs of tokens whose keys and values are already in the cache.
//!
//! The rows of a [`Run`](super::Run) are its tokens' query heads for one key head, token by token.
//! A team takes a block of them, so whatever the group size, its rows share their keys and values and
//! span few positions. It prepares the queries itself, then walks the context from the newest tile
//! to the oldest, copying values while it multiplies keys and the next keys while it weighs values.
//! The tensor cores limit it, if a warp has 32 rows; with 16, shared memory does.

use warpweld_ptx::prelude::*;

use super::cache::{Cache, PAGE_TOKENS};
use super::rope::{Head, QUERY, Rope};
use super::softmax::{BAND_ROWS, Softmax};
use super::table::RUN_TOKENS;
use super::tile::{CHUNK_VALUES, Copier, Tile};
use super::{Layer, Run, Shape};
use crate::stage::{Handoff, Operand, Team};

/// The warps of a team.
pub const WARPS: u32 = 4;

/// The stage, sized for a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prompt {
    shape: Shape,
    warp_rows: u32,
    tile_tokens: u32,
}

impl Prompt {
    /// The largest tiles that fit the target's registers and shared memory.
    pub fn new(shape: Shape, target: Target) -> Self {
        let warp_rows = if shape.dim <= 128 { 32 } else { 16 };
        let tile_tokens =
            if target.has(Feature::AsyncCopy) { PAGE_TOKENS } else { PAGE_TOKENS / 2 };
        Self { shape, warp_rows, tile_tokens }
    }

    /// How many teams share a run. A short run leaves some of them idle.
    pub fn shares(self) -> u32 {
        self.shape.kv_heads * self.blocks()
    }

    /// The blocks of rows in a whole run.
    fn blocks(self) -> u32 {
        RUN_TOKENS * self.shape.group / (WARPS * self.warp_rows)
    }

    /// Emits the stage for one of a run's [`shares`](Self::shares); the first are the longest. The
    /// wait must also make the batch's cache entries visible. An idle team does not wait.
    pub fn emit(
        self,
        team: Team,
        mut scratch: SharedMemory,
        handoff: Handoff,
        layer: &Layer<Traced>,
        (run, share): (Run<Traced>, Val<u32>),
        output: Operand,
    ) {
        assert_eq!(team.warps(), WARPS, "a prompt's team has {WARPS} warps");
        let Self { shape, warp_rows, tile_tokens } = self;
        let block_rows = WARPS * warp_rows;
        let first_row = (self.blocks() - 1 - share / shape.kv_heads) * block_rows;
        let end_row = (run.tokens * shape.group).min(first_row + block_rows);
        when(first_row.lt(end_row), || {
            let own = team.warp * warp_rows;
            let queries = Tile::allocate(&mut scratch, block_rows, shape.dim).skip(own);
            let tiles = [(); 2].map(|()| Tile::allocate(&mut scratch, tile_tokens, shape.dim));
            let kv_head = share % shape.kv_heads;
            let rows = Rows { shape, run, kv_head, first: first_row + own, end: end_row };
            let end = run.position + (end_row - 1) / shape.group + 1;
            let walk = Walk {
                team,
                tiles,
                tile_tokens,
                cache: Cache::new(shape, layer, kv_head),
                pages: layer.table.pages_of(run.sequence),
                end,
                first: Var::new((end - 1) / tile_tokens * tile_tokens),
            };
            let page = Var::new(walk.page(walk.first.get()));

            handoff.wait();
            walk.fetch(KEYS, page.get(), true);
            rows.prepare(team, handoff, layer, queries, warp_rows);
            let softmax = Softmax::new(team.lane, queries, warp_rows / BAND_ROWS);
            walk.emit(&softmax, &rows, page);
            rows.write(&softmax, handoff, output);
        });
    }
}

/// A warp's rows of a run.
struct Rows {
    shape: Shape,
    run: Run<Traced>,
    kv_head: Val<u32>,
    first: Val<u32>,
    /// The end of the team's rows. Those past it are computed from zeros, and dropped.
    end: Val<u32>,
}

impl Rows {
    fn position(&self, row: Val<u32>) -> Val<u32> {
        self.run.position + (self.first + row) / self.shape.group
    }

    /// Whether a row exists, its token in the batch, and its query head.
    fn locate(&self, row: Val<u32>) -> (Val<bool>, Val<u32>, Val<u32>) {
        let (row, group) = (self.first + row, self.shape.group);
        (row.lt(self.end), self.run.first_token + row / group, self.kv_head * group + row % group)
    }

    fn prepare(
        &self,
        team: Team,
        handoff: Handoff,
        layer: &Layer<Traced>,
        to: Tile<Shared>,
        count: u32,
    ) {
        let rope = Rope::new(self.shape, team.lane, WARP_LANES / BAND_ROWS);
        let rows: Vec<_> = (0..count / BAND_ROWS).map(|band| rope.row + band * BAND_ROWS).collect();
        let head = |&row: &Val<u32>| {
            let (wanted, token, head) = self.locate(row);
            let start = self.shape.projection(layer.projections, token, head);
            Head { wanted, kind: QUERY.into(), start }
        };
        let heads: Vec<_> = rows.iter().map(head).collect();
        for (row, chunks) in rows.into_iter().zip(rope.read(handoff, &heads)) {
            let turn = rope.turn(layer.rotation, QUERY.into(), self.position(row));
            for (&chunk, words) in rope.chunks.iter().zip(rope.apply(&turn, &chunks)) {
                to.chunk(row, chunk).store_n(words);
            }
        }
    }

    fn write(&self, softmax: &Softmax, handoff: Handoff, output: Operand) {
        for (row, result) in softmax.rows().zip(softmax.finish()) {
            let (exists, token, head) = self.locate(row);
            let (first, inverse) =
                (head * self.shape.dim + softmax.column(), result.total.recip_approx());
            for ([low, high], chunk) in result.sums.into_iter().zip(0..) {
                let place = output.pair(token, first + chunk * CHUNK_VALUES);
                handoff.write(exists, place, [Val::pack(low * inverse, high * inverse)]);
            }
        }
    }
}

const KEYS: usize = 0;
const VALUES: usize = 1;

/// A team's way back through its context.
struct Walk {
    team: Team,
    tiles: [Tile<Shared>; 2],
    tile_tokens: u32,
    cache: Cache,
    pages: Ptr<Global, u32>,
    /// The position after the team's last.
    end: Val<u32>,
    /// The first position of the tile in hand.
    first: Var<u32>,
}

impl Walk {
    /// The loop. The first tile's keys, from `page`, are already on their way.
    fn emit(&self, softmax: &Softmax, rows: &Rows, page: Var<u32>) {
        let sees_all_before = rows.position(0.into()) + 1;
        do_while(|| {
            let first = self.first.get();
            let (more, older) = (first.gt(0), first.max(self.tile_tokens) - self.tile_tokens);
            let older_page = self.page(older);
            self.settle();
            self.fetch(VALUES, page.get(), true);
            let scores = softmax.scores(self.tiles[KEYS], self.tile_tokens);
            when((first + self.tile_tokens).gt(sees_all_before), || {
                softmax.mask(&scores, first, |row| rows.position(row));
            });
            self.settle();
            self.first.set(older);
            page.set(older_page);
            when(more, || self.fetch(KEYS, older_page, false));
            softmax.absorb(scores, self.tiles[VALUES]);
            more
        });
    }

    fn page(&self, position: Val<u32>) -> Val<u32> {
        (self.pages + position / PAGE_TOKENS).load()
    }

    /// Starts to copy the keys or the values of the tile in hand.
    fn fetch(&self, which: usize, page: Val<u32>, may_be_short: bool) {
        let first = self.first.get();
        let present = may_be_short.then(|| (self.end - first).min(self.tile_tokens));
        let from = self.cache.from(page, first)[which];
        self.copier().copy(self.tiles[which], from, self.tile_tokens, present);
        self.copier().commit();
    }

    /// Waits until the tile on its way has arrived, and no warp reads the other any more.
    fn settle(&self) {
        self.copier().wait(0);
        self.team.sync();
    }

    fn copier(&self) -> Copier {
        Copier { thread: self.team.thread, threads: self.team.threads() }
    }
}
