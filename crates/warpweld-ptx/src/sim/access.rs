//! A simulated thread's access to memory, and all the checks on it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::memory::{GlobalMemory, Region};
use super::shadow::{Conflict, Manner, Stamp, Visitor};
use super::{
    Clock, FaultKind, LANES, Moment, Outcome, Problem, RaceChecks, SHARED_BASE, Warp, lanes_of,
};
use crate::pointer::{Memory, Mode, Ordering, Scope};

/// The most that one thread loads or stores in one instruction.
pub(crate) const MAX_ACCESS_BYTES: usize = 16;

/// What each lane of a warp loads or stores.
pub(crate) type LaneBytes = [[u8; MAX_ACCESS_BYTES]; LANES];

/// The bytes that one thread accesses.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub memory: Memory,
    pub address: u64,
    pub bytes: usize,
    /// A power of two that both the address and the size must be multiples of.
    pub align_bytes: usize,
}

impl Span {
    /// Bytes that must be aligned to their own size.
    pub fn aligned(memory: Memory, address: u64, bytes: usize) -> Self {
        Self { memory, address, bytes, align_bytes: bytes }
    }

    #[inline(always)]
    fn find<'a>(
        self,
        shared: &'a mut Region,
        global: &'a mut GlobalMemory,
    ) -> Option<(&'a mut Region, Range<usize>)> {
        match self.memory {
            Memory::Shared => shared.slice(self.address.checked_sub(SHARED_BASE)?, self.bytes),
            Memory::Global => global.find(self.address, self.bytes),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, bytes, .. } = *self;
        match self.memory {
            Memory::Shared => write!(
                f,
                "{bytes} bytes at shared offset {}",
                address as i32 as i64 - SHARED_BASE as i64
            ),
            Memory::Global => write!(f, "{bytes} bytes at {address:#x}"),
        }
    }
}

/// The bytes that one instruction accesses: as many in each of some lanes, aligned to their size.
pub(crate) struct Spans {
    pub lanes: u32,
    pub memory: Memory,
    pub addresses: [u64; LANES],
    pub bytes: usize,
}

impl Spans {
    /// Each lane and its span.
    pub fn each(&self) -> impl Iterator<Item = (usize, Span)> {
        lanes_of(self.lanes)
            .map(|lane| (lane, Span::aligned(self.memory, self.addresses[lane], self.bytes)))
    }
}

/// What a thread does with a span.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read(Mode),
    Write(Mode),
    /// Through the asynchronous proxy.
    AsyncRead,
    AsyncWrite,
}

impl Access {
    fn writes(self) -> bool {
        matches!(self, Self::Write(_) | Self::AsyncWrite)
    }

    fn manner(self) -> Manner {
        let (Self::Read(mode) | Self::Write(mode)) = self else { return Manner::Async };
        match mode {
            Mode::Plain => Manner::Plain,
            Mode::ReadOnly => Manner::ReadOnly,
            Mode::Atomic(Ordering { scope: Scope::Block, .. }) => Manner::BlockAtomic,
            Mode::Atomic(Ordering { scope: Scope::Gpu, .. }) => Manner::GpuAtomic,
        }
    }
}

impl Warp<'_> {
    /// The bytes of `span`, once the access is found to be aligned, in bounds and free of races.
    #[inline(always)]
    pub fn access(&mut self, lane: usize, span: Span, access: Access) -> Outcome<&mut [u8]> {
        if (span.address as usize | span.bytes) & (span.align_bytes - 1) != 0 {
            let detail = format!("{span} must be aligned to {}", span.align_bytes);
            return Err(Problem::new(FaultKind::Misaligned, lane, detail));
        }
        if self.checks_races(span.memory) {
            self.check_races(lane, span, access)?;
        }
        self.bytes(lane, span)
    }

    /// Reads each lane's span.
    pub fn gather(&mut self, spans: &Spans, mode: Mode) -> Outcome<LaneBytes> {
        let mut gathered = LaneBytes::default();
        // Loads are most of all accesses, and a size that the host's compiler knows halves their cost.
        macro_rules! sized {
            ($bytes:expr) => {
                for (lane, span) in spans.each() {
                    let span = Span::aligned(span.memory, span.address, $bytes);
                    gathered[lane][..$bytes].copy_from_slice(self.access(
                        lane,
                        span,
                        Access::Read(mode),
                    )?);
                }
            };
        }
        match spans.bytes {
            4 => sized!(4),
            8 => sized!(8),
            16 => sized!(16),
            bytes => sized!(bytes),
        }
        Ok(gathered)
    }

    /// The bytes of `span`, if it is in bounds.
    #[inline(always)]
    pub fn bytes(&mut self, lane: usize, span: Span) -> Outcome<&mut [u8]> {
        if self.find(span).is_none() {
            return Err(self.out_of_bounds(lane, span));
        }
        let (region, range) = self.find(span).expect("found just above");
        Ok(&mut region.bytes[range])
    }

    /// Takes the write that was just checked to happen at another moment, as an asynchronous copy's does.
    pub fn credit_write(&mut self, span: Span, moment: Moment) {
        self.credit(span, true, moment);
    }

    /// The same for a read.
    pub fn credit_read(&mut self, span: Span, moment: Moment) {
        self.credit(span, false, moment);
    }

    /// Lets the lanes learn what was released with the values that they read atomically.
    pub fn observe(&mut self, spans: &Spans, ordering: Ordering) {
        let mut found: Vec<(u32, Arc<Clock>)> = Vec::new();
        for (lane, span) in spans.each() {
            let Some((region, range)) = self.find(span) else { continue };
            for (_, clock) in region.released.range(range) {
                match found.last_mut() {
                    Some((readers, last)) if Arc::ptr_eq(last, clock) => *readers |= 1 << lane,
                    _ => found.push((1 << lane, clock.clone())),
                }
            }
        }
        for (readers, clock) in found {
            match ordering.acquire {
                true => self.state.view.acquire(readers, &clock),
                false => self.state.view.bring(reach(spans.memory, ordering), &clock),
            }
        }
    }

    /// Leaves what the lanes release with the values that they wrote atomically. An update also keeps
    /// what was released with the value that it read.
    pub fn announce(&mut self, spans: &Spans, ordering: Ordering, update: bool) {
        let mut released = self.state.view.carried(reach(spans.memory, ordering));
        if ordering.release && spans.lanes != 0 {
            self.state.view.release(spans.lanes, Arc::make_mut(released.insert(Arc::default())));
        }
        for (_, span) in spans.each() {
            let Some((region, range)) = self.find(span) else { continue };
            for offset in range.step_by(size_of::<u32>()) {
                match (&released, update) {
                    (Some(clock), true) => {
                        Arc::make_mut(region.released.entry(offset).or_default()).join(clock)
                    }
                    (Some(clock), false) => drop(region.released.insert(offset, clock.clone())),
                    (None, true) => {}
                    (None, false) => drop(region.released.remove(&offset)),
                }
            }
        }
    }

    #[inline(always)]
    fn find(&mut self, span: Span) -> Option<(&mut Region, Range<usize>)> {
        span.find(&mut self.block.shared, &mut self.device.memory)
    }

    #[inline(always)]
    fn checks_races(&self, memory: Memory) -> bool {
        let needed = if memory == Memory::Shared { RaceChecks::Shared } else { RaceChecks::All };
        self.device.settings.race_checks >= needed
    }

    #[inline(always)]
    fn check_races(&mut self, lane: usize, span: Span, access: Access) -> Outcome {
        let view = &self.state.view;
        let visitor = Visitor {
            stamp: Stamp::new(view.now(), self.state.site, lane, access.writes(), access.manner()),
            known: view.known_to(1 << lane),
            launch_start: self.grid.first_agent,
            block: self.block.agents.clone(),
        };
        let Some((region, range)) = span.find(&mut self.block.shared, &mut self.device.memory)
        else {
            return Ok(());
        };
        let visit = region.shadow.visit(range, &visitor);
        visit.map_err(|(conflict, earlier)| self.race(lane, span, access, conflict, earlier))
    }

    fn credit(&mut self, span: Span, write: bool, moment: Moment) {
        if self.checks_races(span.memory)
            && let Some((region, range)) = self.find(span)
        {
            region.shadow.credit(range, write, moment);
        }
    }

    #[cold]
    fn out_of_bounds(&self, lane: usize, span: Span) -> Box<Problem> {
        let detail = match span.memory {
            Memory::Shared => format!("{span}, of {} bytes in all", self.block.shared.bytes.len()),
            Memory::Global => format!("{span}, {}", self.device.memory.describe(span.address)),
        };
        Problem::new(FaultKind::OutOfBounds, lane, detail)
    }

    #[cold]
    fn race(
        &self,
        lane: usize,
        span: Span,
        access: Access,
        conflict: Conflict,
        earlier: Stamp,
    ) -> Box<Problem> {
        let race = if span.memory == Memory::Shared {
            FaultKind::SharedRace
        } else {
            FaultKind::GlobalRace
        };
        let (kind, relation) = match conflict {
            Conflict::Unordered => (race, "is not ordered after"),
            Conflict::EarlierLaunch => (FaultKind::LaunchRace, "does not wait for"),
            Conflict::Unfenced => (FaultKind::MissingProxyFence, "has no proxy fence after"),
            Conflict::NotReadOnly => (race, "breaks the promise of a read-only pointer, with"),
        };
        let verb = |writes| if writes { "write" } else { "read" };
        let (new, old, author) =
            (verb(access.writes()), verb(earlier.writes()), self.author(earlier));
        Problem::new(kind, lane, format!("its {new} of {span} {relation} the {old} by {author}"))
    }

    /// Who made an access, and where in the source.
    fn author(&self, stamp: Stamp) -> String {
        let agent = stamp.moment.agent;
        let launches = &self.device.launches;
        let (first_agent, program) =
            launches.iter().rfind(|(first, _)| *first <= agent).expect("agents are in launches");
        let who = if *first_agent != self.grid.first_agent {
            format!("an earlier launch of {}", program.entry.name)
        } else if self.block.agents.contains(&agent) {
            let warp = (agent - self.block.agents.start) as usize;
            match usize::from(stamp.lane()) {
                lane @ ..LANES => format!("thread {}", warp * LANES + lane),
                _ => format!("lanes of warp {warp}"),
            }
        } else if stamp.moment == Moment::NEVER
            || self.block.mbarriers.iter().any(|barrier| barrier.copier().agent == agent)
        {
            "an asynchronous copy".into()
        } else {
            "another block".into()
        };
        format!("{who} at {}", program.sites[usize::from(stamp.site())])
    }
}

/// The widest set of threads that an atomic access can synchronise with.
fn reach(memory: Memory, ordering: Ordering) -> Scope {
    if memory == Memory::Shared { Scope::Block } else { ordering.scope }
}
