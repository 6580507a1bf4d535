//! A block's sixteen named barriers.

use std::sync::Arc;

use super::warp::WARP_LANES;
use crate::builder::{block_threads, emit};
use crate::instruction::{Operand, arguments, symbol};
use crate::sim::{Clock, FaultKind, Outcome, Problem, Warp, lanes_of};
use crate::value::Val;

const BARRIERS: usize = 16;

/// A meeting point for some of a block's warps. Every lane of a warp must reach it together.
#[derive(Clone, Copy, Debug)]
pub struct Barrier {
    id: Val<u32>,
    threads: u32,
}

impl Barrier {
    /// Barrier `id`, below 16, which opens when `threads` have arrived. [`sync_block`] uses barrier 0.
    #[track_caller]
    pub fn new(id: impl Into<Val<u32>>, threads: u32) -> Self {
        let id = id.into();
        assert!(
            id.constant().is_none_or(|id| id < BARRIERS as u32),
            "a block has {BARRIERS} barriers"
        );
        assert!(
            (1..=block_threads()).contains(&threads) && threads.is_multiple_of(WARP_LANES),
            "a barrier is for whole warps of the block, not {threads} threads"
        );
        Self { id, threads }
    }

    /// How many threads meet at it.
    pub fn threads(self) -> u32 {
        self.threads
    }

    /// Arrives and waits for the others. Their earlier memory accesses come before this thread's later ones.
    #[track_caller]
    pub fn sync(self) {
        let (id, threads) = (self.id.operand(), self.threads);
        emit("bar.sync", arguments![id, symbol(threads)], move |warp| {
            arrive(warp, id, threads, true)
        });
        emit("", arguments![], |warp| {
            match warp.block.barriers.passes[warp.state.index].take() {
                Some(clock) => warp.state.view.acquire(u32::MAX, &clock),
                None => warp.retry(),
            }
            Ok(())
        });
    }

    /// Arrives and goes on.
    #[track_caller]
    pub fn arrive(self) {
        let (id, threads) = (self.id.operand(), self.threads);
        emit("bar.arrive", arguments![id, symbol(threads)], move |warp| {
            arrive(warp, id, threads, false)
        });
    }
}

/// Waits for every thread of the block.
#[track_caller]
pub fn sync_block() {
    Barrier::new(0, block_threads()).sync();
}

/// The simulated state of a block's barriers.
#[derive(Default)]
pub(crate) struct Barriers {
    meetings: [Meeting; BARRIERS],
    /// For each warp whose barrier has opened: what the warps that met there had seen.
    passes: [Option<Arc<Clock>>; 32],
}

#[derive(Default)]
struct Meeting {
    threads: u32,
    arrived_warps: u32,
    waiting_warps: u32,
    clock: Clock,
}

impl Barriers {
    /// Whether this warp of the block waits at a barrier.
    pub fn holds(&self, warp: usize) -> bool {
        self.meetings.iter().any(|meeting| meeting.waiting_warps >> warp & 1 != 0)
    }
}

fn arrive(warp: &mut Warp, id: Operand, threads: u32, wait: bool) -> Outcome {
    warp.require_every_lane()?;
    let misuse = |detail: String| Err(Problem::new(FaultKind::Divergence, 0, detail));
    let [id, others @ ..] = warp.read::<u32>(id);
    if others.iter().any(|&other| other != id) {
        return misuse("the lanes name different barriers".into());
    }
    let Barriers { meetings, passes } = &mut warp.block.barriers;
    let Some(meeting) = meetings.get_mut(id as usize) else {
        return Err(Problem::new(FaultKind::Misuse, 0, format!("there is no barrier {id}")));
    };
    let this_warp = 1 << warp.state.index;
    if meeting.arrived_warps & this_warp != 0 {
        return misuse(format!("the warp arrives at barrier {id} again before it has opened"));
    }
    if meeting.arrived_warps != 0 && meeting.threads != threads {
        return misuse(format!("barrier {id} awaits {} threads, not {threads}", meeting.threads));
    }
    meeting.threads = threads;
    meeting.arrived_warps |= this_warp;
    meeting.waiting_warps |= if wait { this_warp } else { 0 };
    warp.state.view.sync_lanes();
    warp.state.view.release(u32::MAX, &mut meeting.clock);
    if meeting.arrived_warps.count_ones() * WARP_LANES == threads {
        let Meeting { waiting_warps, clock, .. } = std::mem::take(meeting);
        let clock = Arc::new(clock);
        lanes_of(waiting_warps).for_each(|waiting| passes[waiting] = Some(clock.clone()));
    }
    Ok(())
}
