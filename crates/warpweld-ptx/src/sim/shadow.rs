//! The race checker: who last accessed each word of a memory.

use std::ops::Range;

use super::clock::{Agent, Clock, Moment, SEVERAL_LANES};

const WORD_BYTES: usize = 4;
const PAGE_WORDS: usize = 256;

/// How an access is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Manner {
    Plain,
    ReadOnly,
    BlockAtomic,
    GpuAtomic,
    /// Through the asynchronous proxy: a bulk copy or a `wgmma`.
    Async,
}

/// One access to one word. The default is no access.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Stamp {
    pub moment: Moment,
    pub site: u16,
    pub lane: u8,
    /// From the lowest bit: four for the bytes touched, one for a write, three for the manner.
    flags: u8,
}

impl Stamp {
    const BYTES: u8 = 0x0F;
    const WRITE: u8 = 0x10;

    pub fn new(moment: Moment, site: u16, lane: usize, write: bool, manner: Manner) -> Self {
        let flags = if write { Self::WRITE } else { 0 } | (manner as u8) << 5;
        Self { moment, site, lane: lane as u8, flags }
    }

    pub fn writes(self) -> bool {
        self.flags & Self::WRITE != 0
    }

    pub fn is(self, manner: Manner) -> bool {
        self.flags >> 5 == manner as u8
    }

    fn is_atomic(self) -> bool {
        self.is(Manner::BlockAtomic) || self.is(Manner::GpuAtomic)
    }

    fn touches_all_of(self, other: Self) -> bool {
        other.flags & !self.flags & Self::BYTES == 0
    }
}

/// The last write, then the two latest other accesses that still matter.
type Cell = [Stamp; 3];

/// Why an earlier access forbids a new one.
#[derive(Clone, Copy)]
pub(super) enum Conflict {
    Unordered,
    EarlierLaunch,
    Unfenced,
    /// Something that a read-only load reads is written.
    NotReadOnly,
}

/// A new access, and what its thread knows.
pub(super) struct Visitor<'a> {
    pub stamp: Stamp,
    pub known: &'a Clock,
    /// The first agent of this launch, and the warps of this block.
    pub launch_start: Agent,
    pub block: Range<Agent>,
}

impl Visitor<'_> {
    #[inline]
    fn conflict(&self, new: Stamp, old: Stamp) -> Option<Conflict> {
        if old.flags & new.flags & Stamp::BYTES == 0 || !(old.writes() || new.writes()) {
            return None;
        }
        let earlier_launch = old.moment.agent < self.launch_start;
        if new.is(Manner::ReadOnly) || (old.is(Manner::ReadOnly) && !earlier_launch) {
            return Some(Conflict::NotReadOnly);
        }
        if old.is_atomic() && new.is_atomic() {
            let gpu_wide = old.is(Manner::GpuAtomic) && new.is(Manner::GpuAtomic);
            if gpu_wide || self.block.contains(&old.moment.agent) {
                return None;
            }
        }
        if earlier_launch {
            return (!self.known.earlier_launches).then_some(Conflict::EarlierLaunch);
        }
        let same_thread = old.moment.agent == new.moment.agent && old.lane == new.lane;
        if !same_thread && !self.known.includes(old.moment, old.lane) {
            return Some(Conflict::Unordered);
        }
        let crosses_proxies = new.is(Manner::Async) && old.writes() && !old.is(Manner::Async);
        (crosses_proxies && !self.known.includes_fenced(old.moment, old.lane))
            .then_some(Conflict::Unfenced)
    }
}

/// Adds an access that has no conflict to a word's history.
#[inline]
fn remember([write, latest, older]: &mut Cell, mut new: Stamp) {
    if new.writes() {
        let supersedes = |old: Stamp| !new.is_atomic() && new.touches_all_of(old);
        for old in [&mut *latest, older] {
            if supersedes(*old) {
                *old = Stamp::default();
            }
        }
        let replaced = std::mem::replace(write, new);
        if supersedes(replaced) || replaced == Stamp::default() {
            return;
        }
        new = replaced;
    }
    if latest.moment == new.moment && latest.flags == new.flags {
        new.lane = if latest.lane == new.lane { new.lane } else { SEVERAL_LANES };
    } else if latest.moment.agent != new.moment.agent
        || !new.touches_all_of(*latest)
        || latest.writes()
    {
        *older = *latest;
    }
    *latest = new;
}

/// The history of each word of a region, in pages that are made on first touch.
#[derive(Default)]
pub(super) struct Shadow {
    pages: Vec<Option<Box<[Cell; PAGE_WORDS]>>>,
}

impl Shadow {
    #[inline]
    fn cell(&mut self, word: usize) -> &mut Cell {
        let page = word / PAGE_WORDS;
        if page >= self.pages.len() {
            self.pages.resize(page + 1, None);
        }
        &mut self.pages[page].get_or_insert_with(blank_page)[word % PAGE_WORDS]
    }

    /// Checks an access to `bytes` against the earlier ones, and remembers it.
    #[inline]
    pub fn visit(
        &mut self,
        bytes: Range<usize>,
        visitor: &Visitor,
    ) -> Result<(), (Conflict, Stamp)> {
        // An access is aligned, so it is whole words or a part of one.
        let touched = ((1 << bytes.len().min(WORD_BYTES)) - 1) << (bytes.start % WORD_BYTES);
        let new = Stamp { flags: visitor.stamp.flags | touched, ..visitor.stamp };
        // Neighbours mostly share a history, and so an outcome.
        let mut neighbour: Option<(Cell, Cell)> = None;
        for word in words(bytes) {
            let cell = self.cell(word);
            match &neighbour {
                Some((before, after)) if before == cell => *cell = *after,
                _ => {
                    let before = *cell;
                    for old in before {
                        if let Some(conflict) = visitor.conflict(new, old) {
                            return Err((conflict, old));
                        }
                    }
                    remember(cell, new);
                    neighbour = Some((before, *cell));
                }
            }
        }
        Ok(())
    }

    /// Moves the latest write, or the latest read, of `bytes` to another moment.
    pub fn credit(&mut self, bytes: Range<usize>, write: bool, moment: Moment) {
        words(bytes).for_each(|word| self.cell(word)[usize::from(!write)].moment = moment);
    }
}

#[cold]
fn blank_page() -> Box<[Cell; PAGE_WORDS]> {
    Box::new([Cell::default(); PAGE_WORDS])
}

fn words(bytes: Range<usize>) -> Range<usize> {
    bytes.start / WORD_BYTES..bytes.end.div_ceil(WORD_BYTES)
}
