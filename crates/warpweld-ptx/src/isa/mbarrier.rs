//! Barriers in shared memory, which count arrivals and the bytes of asynchronous copies.

use super::control::do_while;
use crate::builder::{emit, new_register, require, require_isa, target};
use crate::instruction::{Operand, Place, arguments, symbol};
use crate::pointer::{Memory, Mode, Ordering, Ptr, Scope, Shared};
use crate::record::{Record, Source};
use crate::sim::{
    Access, Agent, Clock, FaultKind, LANES, Moment, Outcome, Problem, Span, Warp, lanes_of,
};
use crate::target::Feature;
use crate::types::Class;
use crate::value::Val;

/// A barrier in shared memory: allocate it, and use it through the pointer.
///
/// It goes through phases 0, 1, 2 and so on. A phase ends when its arrivals are in and the bytes that it
/// expects have landed.
#[derive(Clone, Copy, Debug)]
pub struct Mbarrier;

impl Record for Mbarrier {
    type Traced = ();
    const BYTES: usize = 8;
    const ALIGN_BYTES: usize = 8;

    fn zeroed() -> Self {
        Self
    }

    fn write_to(&self, _: &mut [u8]) {}

    fn trace(_: Source) {}
}

impl Ptr<Shared, Mbarrier> {
    /// Starts phase 0, with `arrivals` threads to arrive in each phase. One thread does this, then
    /// [`fence_mbarrier_init`], and then a block barrier comes before any use.
    #[track_caller]
    pub fn init(self, arrivals: impl Into<Val<u32>>) {
        require(Feature::Mbarrier, "mbarrier.init");
        let (place, arrivals) = (self.place(), arrivals.into().operand());
        emit("mbarrier.init.shared.b64", arguments![place, arrivals], move |warp| {
            let (addresses, arrivals) = (warp.addresses(place), warp.read::<u32>(arrivals));
            lanes_of(warp.state.active)
                .try_for_each(|lane| init(warp, lane, addresses[lane], arrivals[lane]))
        });
    }

    /// Each thread arrives once, releasing its earlier memory accesses to those who wait.
    #[track_caller]
    pub fn arrive(self) {
        require(Feature::Mbarrier, "mbarrier.arrive");
        let place = self.place();
        let unused_state = new_register(Class::B64);
        emit("mbarrier.arrive.shared.b64", arguments![unused_state, place], move |warp| {
            arrive(warp, place, Val::from(0u32).operand())
        });
    }

    /// Arrives, and makes this phase also wait for `bytes` more of bulk copies.
    #[track_caller]
    pub fn arrive_expect_bytes(self, bytes: impl Into<Val<u32>>) {
        require(Feature::BulkCopy, "mbarrier.arrive.expect_tx");
        let (place, bytes) = (self.place(), bytes.into().operand());
        emit(
            "mbarrier.arrive.expect_tx.shared.b64",
            arguments![symbol("_"), place, bytes],
            move |warp| arrive(warp, place, bytes),
        );
    }

    /// Whether the latest phase with this parity (0 or 1) has ended; if so, acquires what it released.
    /// On a new barrier, parity 1 counts as ended.
    #[track_caller]
    pub fn test(self, parity: impl Into<Val<u32>>) -> Val<bool> {
        self.poll("test_wait", parity.into())
    }

    /// Like [`test`](Self::test), but the hardware may first sleep a while. The step of a bounded wait.
    #[track_caller]
    pub fn try_wait(self, parity: impl Into<Val<u32>>) -> Val<bool> {
        let can_sleep = target().has(Feature::BulkCopy);
        self.poll(if can_sleep { "try_wait" } else { "test_wait" }, parity.into())
    }

    /// Waits until [`test`](Self::test) would hold, for ever if need be.
    #[track_caller]
    pub fn wait(self, parity: impl Into<Val<u32>>) {
        let parity = parity.into();
        crate::builder::on_behalf_of_caller(|| do_while(|| !self.try_wait(parity)));
    }

    #[track_caller]
    fn poll(self, name: &str, parity: Val<u32>) -> Val<bool> {
        require(Feature::Mbarrier, "mbarrier.test_wait");
        require_isa((7, 1));
        let (place, parity, ended) =
            (self.place(), parity.operand(), new_register(Class::Predicate));
        emit(
            format!("mbarrier.{name}.parity.shared.b64"),
            arguments![ended, place, parity],
            move |warp| {
                let mut ended_lanes = 0;
                for_each_barrier(warp, place, parity, |warp, lanes, index, parity| {
                    ended_lanes |= if poll(warp, lanes, index, parity)? { lanes } else { 0 };
                    Ok(())
                })?;
                warp.write(ended, std::array::from_fn(|lane| ended_lanes >> lane & 1 != 0));
                if ended_lanes != warp.state.active {
                    warp.pause();
                }
                Ok(())
            },
        );
        Val::in_register(ended)
    }
}

/// Makes this thread's [`init`](Ptr::init)s visible to bulk copies. Emits nothing on targets without those.
pub fn fence_mbarrier_init() {
    if target().has(Feature::BulkCopy) {
        emit("fence.mbarrier_init.release.cluster", arguments![], |_| Ok(()));
    }
}

/// The most arrivals, and the most bytes, that a phase can wait for.
const MAX_COUNT: u32 = (1 << 20) - 1;

/// A simulated barrier's memory holds this, then its index among the block's. Anything else there means
/// that it was never initialised, or was overwritten.
const TAG: [u8; 4] = *b"mbar";

/// A simulated barrier.
pub(crate) struct Phases {
    /// Who the race checker takes the copies that signal this barrier to be made by.
    agent: Agent,
    phase: u32,
    arrivals: u32,
    missing_arrivals: u32,
    missing_bytes: i64,
    /// Copies land only when a warp polls the barrier, which is as late as they can.
    pub in_flight: Vec<Delivery>,
    /// What the arrivals so far have released, and what those of the ended phases had.
    arriving: Clock,
    ended: Clock,
}

/// Something that will happen to a barrier later.
pub(crate) enum Delivery {
    /// Bytes land in shared memory, and the barrier counts them if they are a bulk copy.
    Copy {
        destination: Span,
        bytes: Vec<u8>,
        counted: bool,
    },
    Arrival,
}

impl Phases {
    /// When the copies that signal the current phase are taken to happen.
    pub fn copier(&self) -> Moment {
        Moment { agent: self.agent, time: self.phase + 1 }
    }

    pub fn awaits_bulk_copy(&self) -> bool {
        self.in_flight
            .iter()
            .any(|delivery| matches!(delivery, Delivery::Copy { counted: true, .. }))
    }

    fn count_arrival(&mut self, lane: usize) -> Outcome {
        let Some(missing) = self.missing_arrivals.checked_sub(1) else {
            let detail =
                format!("more than the mbarrier's {} arrivals in one phase", self.arrivals);
            return Err(Problem::new(FaultKind::Misuse, lane, detail));
        };
        self.missing_arrivals = missing;
        Ok(())
    }

    fn end_phase_if_complete(&mut self, lane: usize) -> Outcome {
        if self.missing_arrivals != 0 || self.missing_bytes != 0 {
            return Ok(());
        }
        if !self.in_flight.is_empty() {
            let detail =
                "an mbarrier's phase ends before its copies: it expects too few bytes or arrivals";
            return Err(Problem::new(FaultKind::Misuse, lane, detail));
        }
        self.arriving.include(self.copier());
        self.ended.clone_from(&self.arriving);
        self.phase += 1;
        self.missing_arrivals = self.arrivals;
        Ok(())
    }
}

fn init(warp: &mut Warp, lane: usize, address: u64, arrivals: u32) -> Outcome {
    if !(1..=MAX_COUNT).contains(&arrivals) {
        return Err(Problem::new(
            FaultKind::Misuse,
            lane,
            format!("an mbarrier of {arrivals} arrivals"),
        ));
    }
    let index = warp.block.mbarriers.len() as u32;
    let span = Span::aligned(Memory::Shared, address, Mbarrier::BYTES);
    warp.access(lane, span, Access::Write(Mode::Plain))?
        .copy_from_slice([TAG, index.to_le_bytes()].as_flattened());
    warp.block.mbarriers.push(Phases {
        agent: warp.device.new_agents(1),
        phase: 0,
        arrivals,
        missing_arrivals: arrivals,
        missing_bytes: 0,
        in_flight: Vec::new(),
        arriving: Clock::default(),
        ended: Clock::default(),
    });
    Ok(())
}

/// The index of the block's barrier at `address`.
pub(super) fn find(warp: &mut Warp, lane: usize, address: u64) -> Outcome<usize> {
    let span = Span::aligned(Memory::Shared, address, Mbarrier::BYTES);
    let relaxed = Mode::Atomic(Ordering { scope: Scope::Block, acquire: false, release: false });
    let [tag, index]: [[u8; 4]; 2] =
        bytemuck::pod_read_unaligned(warp.access(lane, span, Access::Read(relaxed))?);
    let index = u32::from_le_bytes(index) as usize;
    if tag != TAG || index >= warp.block.mbarriers.len() {
        return Err(Problem::new(
            FaultKind::Misuse,
            lane,
            format!("no initialised mbarrier is at {span}"),
        ));
    }
    Ok(index)
}

/// Calls `action` once for each set of active lanes that agree on the barrier and on `operand`, with
/// those lanes, the barrier's index and the operand.
fn for_each_barrier(
    warp: &mut Warp,
    place: Place,
    operand: Operand,
    mut action: impl FnMut(&mut Warp, u32, usize, u32) -> Outcome,
) -> Outcome {
    let (addresses, values) = (warp.addresses(place), warp.read::<u32>(operand));
    let mut remaining = warp.state.active;
    while let Some(first) = lanes_of(remaining).next() {
        let agrees =
            |lane: usize| addresses[lane] == addresses[first] && values[lane] == values[first];
        let lanes =
            remaining & (0..LANES).fold(0, |lanes, lane| lanes | u32::from(agrees(lane)) << lane);
        let index = find(warp, first, addresses[first])?;
        action(warp, lanes, index, values[first])?;
        remaining &= !lanes;
    }
    Ok(())
}

fn arrive(warp: &mut Warp, place: Place, bytes: Operand) -> Outcome {
    warp.note_progress();
    for_each_barrier(warp, place, bytes, |warp, lanes, index, bytes| {
        let barrier = &mut warp.block.mbarriers[index];
        warp.state.view.release(lanes, &mut barrier.arriving);
        lanes_of(lanes).try_for_each(|lane| {
            barrier.missing_bytes += i64::from(bytes);
            if barrier.missing_bytes > MAX_COUNT.into() {
                let detail = format!("an mbarrier can expect {MAX_COUNT} bytes at most");
                return Err(Problem::new(FaultKind::Misuse, lane, detail));
            }
            barrier.count_arrival(lane)?;
            barrier.end_phase_if_complete(lane)
        })
    })
}

fn poll(warp: &mut Warp, lanes: u32, index: usize, parity: u32) -> Outcome<bool> {
    let lane = lanes.trailing_zeros() as usize;
    if parity > 1 {
        return Err(Problem::new(
            FaultKind::Misuse,
            lane,
            format!("a parity is 0 or 1, not {parity}"),
        ));
    }
    let has_ended = |barrier: &Phases| barrier.phase % 2 != parity;
    let barrier = &warp.block.mbarriers[index];
    if !has_ended(barrier) && !barrier.in_flight.is_empty() && warp.device.toss_coin() {
        deliver(warp, lane, index)?;
    }
    let barrier = &warp.block.mbarriers[index];
    if has_ended(barrier) {
        warp.state.view.acquire(lanes, &barrier.ended);
    }
    Ok(has_ended(barrier))
}

fn deliver(warp: &mut Warp, lane: usize, index: usize) -> Outcome {
    warp.note_progress();
    for delivery in std::mem::take(&mut warp.block.mbarriers[index].in_flight) {
        match delivery {
            Delivery::Copy { destination, bytes, counted } => {
                warp.bytes(lane, destination)?.copy_from_slice(&bytes);
                warp.block.mbarriers[index].missing_bytes -=
                    if counted { bytes.len() as i64 } else { 0 };
            }
            Delivery::Arrival => warp.block.mbarriers[index].count_arrival(lane)?,
        }
    }
    warp.block.mbarriers[index].end_phase_if_complete(lane)
}
