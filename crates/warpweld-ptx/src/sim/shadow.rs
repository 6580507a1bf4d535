//! The race checker: who last accessed each word of a memory.

use std::convert::Infallible;
use std::ops::Range;

use super::MAX_ACCESS_BYTES;
use super::clock::{Agent, Clock, Moment, SEVERAL_LANES};

const WORD_BYTES: usize = 4;
const PAGE_BYTES: usize = 1024;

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

/// One access to one granule. The default is no access.
#[derive(Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Stamp {
    pub moment: Moment,
    /// From the lowest bit: 4 for which bytes of a word are touched, 1 for a write, 3 for the manner, 8
    /// for the lane and 16 for the source line.
    details: u32,
}

impl Stamp {
    const BYTES: u32 = 0x0F;
    const WRITE: u32 = 0x10;
    const LANE: u32 = 0xFF00;

    pub fn new(moment: Moment, site: u16, lane: usize, write: bool, manner: Manner) -> Self {
        let how = (u32::from(write) * Self::WRITE) | (manner as u32) << 5;
        Self { moment, details: how | (lane as u32) << 8 | u32::from(site) << 16 }
    }

    pub fn site(self) -> u16 {
        (self.details >> 16) as u16
    }

    pub fn lane(self) -> u8 {
        (self.details >> 8) as u8
    }

    pub fn writes(self) -> bool {
        self.details & Self::WRITE != 0
    }

    /// The bytes, whether it writes, and the manner.
    fn how(self) -> u8 {
        self.details as u8
    }

    fn is(self, manner: Manner) -> bool {
        self.how() >> 5 == manner as u8
    }

    fn is_atomic(self) -> bool {
        self.is(Manner::BlockAtomic) || self.is(Manner::GpuAtomic)
    }

    fn touches_all_of(self, other: Self) -> bool {
        other.details & !self.details & Self::BYTES == 0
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
    #[inline(always)]
    fn conflict(&self, new: Stamp, old: Stamp) -> Option<Conflict> {
        if old.details & new.details & Stamp::BYTES == 0 || !(old.writes() || new.writes()) {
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
        let same_thread = old.moment.agent == new.moment.agent && old.lane() == new.lane();
        if !same_thread && !self.known.includes(old.moment, old.lane()) {
            return Some(Conflict::Unordered);
        }
        let crosses_proxies = new.is(Manner::Async) && old.writes() && !old.is(Manner::Async);
        (crosses_proxies && !self.known.includes_fenced(old.moment, old.lane()))
            .then_some(Conflict::Unfenced)
    }
}

/// Adds an access that has no conflict to a granule's history.
#[inline(always)]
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
    if latest.moment == new.moment && latest.how() == new.how() {
        if latest.lane() != new.lane() {
            new.details = new.details & !Stamp::LANE | u32::from(SEVERAL_LANES) << 8;
        }
    } else if latest.moment.agent != new.moment.agent
        || !new.touches_all_of(*latest)
        || latest.writes()
    {
        *older = *latest;
    }
    *latest = new;
}

/// The history of a region, in pages that are made on first touch.
#[derive(Default)]
pub(super) struct Shadow {
    pages: Vec<Page>,
}

/// A page has a cell for each granule. Granules start at 16 bytes, and split as far as words when a
/// narrower access comes.
#[derive(Clone, Default)]
struct Page {
    cells: Box<[Cell]>,
}

impl Page {
    #[cold]
    fn split(&mut self, granules: usize) {
        let coarse = |index| self.cells.get(index * self.cells.len() / granules).copied();
        self.cells = (0..granules).map(|index| coarse(index).unwrap_or_default()).collect();
    }
}

impl Shadow {
    /// Calls `action` on the cells of an aligned access: part of a word, or a multiple of its granule.
    #[inline(always)]
    fn each_cell<E>(
        &mut self,
        bytes: Range<usize>,
        mut action: impl FnMut(&mut Cell) -> Result<(), E>,
    ) -> Result<(), E> {
        let granules =
            PAGE_BYTES >> bytes.len().clamp(WORD_BYTES, MAX_ACCESS_BYTES).trailing_zeros();
        let mut at = bytes.start;
        while at < bytes.end {
            if at / PAGE_BYTES >= self.pages.len() {
                self.pages.resize(at / PAGE_BYTES + 1, Page::default());
            }
            let page = &mut self.pages[at / PAGE_BYTES];
            if page.cells.len() < granules {
                page.split(granules);
            }
            action(&mut page.cells[at % PAGE_BYTES * page.cells.len() / PAGE_BYTES])?;
            at += PAGE_BYTES >> page.cells.len().trailing_zeros();
        }
        Ok(())
    }

    /// Checks an access to `bytes` against the earlier ones, and remembers it.
    #[inline(always)]
    pub fn visit(
        &mut self,
        bytes: Range<usize>,
        visitor: &Visitor,
    ) -> Result<(), (Conflict, Stamp)> {
        let touched = ((1 << bytes.len().min(WORD_BYTES)) - 1) << (bytes.start % WORD_BYTES);
        let new = Stamp { details: visitor.stamp.details | touched, ..visitor.stamp };
        // The words of a wide access mostly have the same history, and so the same verdict.
        let mut last: Option<[Cell; 2]> = None;
        self.each_cell(
            bytes,
            #[inline(always)]
            |cell| {
                if let Some([before, after]) = &last
                    && bytemuck::bytes_of(before) == bytemuck::bytes_of(cell)
                {
                    *cell = *after;
                    return Ok(());
                }
                let before = *cell;
                for &old in &*cell {
                    if let Some(conflict) = visitor.conflict(new, old) {
                        return Err((conflict, old));
                    }
                }
                remember(cell, new);
                last = Some([before, *cell]);
                Ok(())
            },
        )
    }

    /// Moves the latest write, or the latest read, of `bytes` to another moment.
    pub fn credit(&mut self, bytes: Range<usize>, write: bool, moment: Moment) {
        let Ok(()) = self.each_cell::<Infallible>(bytes, |cell| {
            cell[usize::from(!write)].moment = moment;
            Ok(())
        });
    }
}
