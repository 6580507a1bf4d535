//! Where tokens are in the key and value cache, and the ops that work on it.
//!
//! A cache is `[B, H, S, D]`: for each of `B` *pages* and each head, `S` slots of `D` values. In a
//! dense cache a sequence's page is its own number. In a paged one a table gives it several.

use super::signature::Signature;
use super::{DType, Tensor};
use crate::{Result, ensure};

const HEAD_SIZES: [usize; 4] = [64, 96, 128, 256];

/// The positions of a call's tokens. Those on the device are u32, and are read when the op runs.
#[derive(Clone, Debug)]
pub enum Positions {
    /// Token `t` is at `p + t`.
    Host(u32),
    /// Either `[1]`, holding such a `p`, or `[T]`, holding each token's own position.
    Device(Tensor),
    /// The tokens are the last ones of several sequences, one sequence after another.
    Packed {
        /// `[B + 1]`, ascending: each sequence's first token in this call, then where the last ends.
        starts: Tensor,
        /// `[B]`: each sequence's length, with this call's tokens.
        lengths: Tensor,
    },
}

/// The positions of a call's tokens, and the pages that hold them.
///
/// A `u32` converts to [`Positions::Host`] and a `&Tensor` to [`Positions::Device`], both in a dense
/// cache. A token whose place on the device is outside the cache is not written to it.
#[derive(Clone, Debug)]
pub struct Places {
    /// The positions.
    pub positions: Positions,
    /// For a paged cache, `[sequences, pages]`: the page of each `S` positions of each sequence.
    pub pages: Option<Tensor>,
}

impl From<Positions> for Places {
    fn from(positions: Positions) -> Self {
        Self { positions, pages: None }
    }
}

impl From<u32> for Places {
    fn from(first: u32) -> Self {
        Positions::Host(first).into()
    }
}

impl From<&Tensor> for Places {
    fn from(positions: &Tensor) -> Self {
        Positions::Device(positions.clone()).into()
    }
}

impl Places {
    /// The position of a token that is in no sequence, or past the last that a u32 holds.
    pub const NOWHERE: u32 = u32::MAX;

    /// These positions in a paged cache, whose table is `pages`.
    pub fn paged(positions: impl Into<Self>, pages: &Tensor) -> Self {
        Self { pages: Some(pages.clone()), ..positions.into() }
    }

    /// The sequence and the position of a token of `batch`. `read` gives an element of a tensor.
    pub fn locate(
        &self,
        read: impl Fn(&Tensor, usize) -> u32,
        batch: usize,
        token: usize,
    ) -> (usize, u32) {
        match &self.positions {
            Positions::Host(first) => (batch, first.saturating_add(token as u32)),
            Positions::Device(first) if first.shape().count() == 1 => {
                (batch, read(first, 0).saturating_add(token as u32))
            }
            Positions::Device(each) => (batch, read(each, token)),
            Positions::Packed { starts, lengths } => {
                let started = |&sequence: &usize| read(starts, sequence) as usize <= token;
                let sequence = (1..lengths.shape().count()).take_while(started).count();
                let to_come = read(starts, sequence + 1).saturating_sub(token as u32);
                let position = read(lengths, sequence).checked_sub(to_come).filter(|_| to_come > 0);
                (sequence, position.unwrap_or(Self::NOWHERE))
            }
        }
    }

    /// The page and the slot of a position in `cache`, unless it has none.
    pub fn slot(
        &self,
        read: impl Fn(&Tensor, usize) -> u32,
        cache: &Tensor,
        (sequence, position): (usize, u32),
    ) -> Option<(usize, usize)> {
        let ([pages, _, slots, _], position) = (cache.shape().padded(), position as usize);
        if position >= self.capacity(cache) {
            return None;
        }
        let page = self.pages.as_ref().map_or(sequence, |table| {
            read(table, sequence * table.shape().columns() + position / slots) as usize
        });
        (page < pages).then_some((page, position % slots))
    }

    /// The positions that a sequence has room for in `cache`.
    pub fn capacity(&self, cache: &Tensor) -> usize {
        let pages = self.pages.as_ref().map_or(1, |table| table.shape().columns());
        pages.saturating_mul(cache.shape().padded()[2]).min(i32::MAX as usize)
    }

    /// Checks the places of `[batches, tokens]` tokens, in `cache` if they have one.
    pub(super) fn check<'a>(
        &'a self,
        signature: &mut Signature<'a>,
        [batches, tokens]: [usize; 2],
        cache: Option<&Tensor>,
    ) -> Result<()> {
        let (op, mut sequences) = (signature.op, batches);
        let room = cache.map_or(Self::NOWHERE as usize, |cache| self.capacity(cache));
        match &self.positions {
            &Positions::Host(first) => {
                let fits = first as usize + tokens <= room;
                ensure!(fits, op, "{tokens} tokens at position {first} must fit in {room} slots");
            }
            Positions::Device(positions) => {
                let [count] = signature.indices(("positions", positions), ["T"])?;
                ensure!(
                    count == 1 || count == tokens,
                    op,
                    "positions must be [1] or [{tokens}], not [{count}]"
                );
            }
            Positions::Packed { starts, lengths } => {
                [sequences] = signature.indices(("lengths", lengths), ["B"])?;
                signature.indices(("starts", starts), ["B + 1"])?;
                signature.expect_shape(("starts", starts), &[sequences + 1])?;
                ensure!(sequences > 0 || tokens == 0, op, "{tokens} tokens must be in a sequence");
                ensure!(batches == 1, op, "packed tokens must be one batch, not {batches}");
            }
        }
        let (what, held) = match (&self.pages, cache) {
            (Some(table), _) => {
                ("the page table", signature.indices(("the page table", table), ["B", "pages"])?[0])
            }
            (None, Some(cache)) => ("the cache", cache.shape().padded()[0]),
            (None, None) => return Ok(()),
        };
        ensure!(held == sequences, op, "{what} must have {sequences} sequences, not {held}");
        Ok(())
    }
}

/// Moves a run of slots to the start of each head of the keys and the values.
pub struct Compaction {
    /// The keys and the values.
    pub caches: [Tensor; 2],
    /// The run's first slot.
    pub source: usize,
    /// Its length.
    pub count: usize,
}

impl Compaction {
    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let Self { caches: [keys, values], source, count } = self;
        let [_, _, slots, _] = signature.cache(("the key cache", keys), DType::FLOATS)?;
        signature.cache(("the value cache", values), &[keys.dtype()])?;
        signature.expect_shape(("the value cache", values), &keys.shape())?;
        let fits = source.saturating_add(*count) <= slots;
        ensure!(fits, signature.op, "{count} slots from {source} on must fit in {slots}");
        Ok(())
    }
}

/// `softmax(scale · q · kᵀ) · v` over the positions up to each query's own.
pub struct Attention {
    /// `[T, Hq, D]`.
    pub queries: Tensor,
    /// The keys and the values.
    pub caches: [Tensor; 2],
    /// The queries' places.
    pub places: Places,
    /// What `q · k` is multiplied by.
    pub scale: f32,
    /// The most positions that a query sees, its own included.
    pub window: u32,
}

impl Attention {
    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let (op, Self { queries, caches: [keys, values], places, .. }) = (signature.op, self);
        let [tokens, heads, dim] =
            signature.axes(("q", queries), DType::COMMON, ["T", "Hq", "D"])?;
        let dtype = queries.dtype();
        let [_, kv_heads, _, kv_dim] =
            signature.axes(("the key cache", keys), &[dtype], ["B", "H", "S", "D"])?;
        signature.exactly(("the value cache", values), dtype, &keys.shape())?;
        ensure!(HEAD_SIZES.contains(&dim), op, "D must be one of {HEAD_SIZES:?}, not {dim}");
        ensure!(kv_dim == dim, op, "the cache's D must be {dim}, not {kv_dim}");
        ensure!(
            kv_heads > 0 && heads % kv_heads == 0,
            op,
            "the cache's {kv_heads} heads must divide q's {heads}"
        );
        ensure!(self.window > 0, op, "the window must hold at least one position");
        ensure!(self.scale.is_finite(), op, "the scale must be finite, not {}", self.scale);
        let unrelated =
            matches!(&places.positions, Positions::Device(each) if each.shape().count() > 1);
        ensure!(!unrelated, op, "positions must be a scalar, or packed sequences");
        places.check(signature, [1, tokens], Some(keys))?;
        signature.output(dtype, &queries.shape())
    }
}
