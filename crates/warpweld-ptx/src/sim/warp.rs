//! The state of the simulated machine, as a running warp sees it.

use std::ops::Range;
use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::memory::{GlobalMemory, Region};
use super::registers::Slot;
use super::settings::RESERVED_SHARED_BYTES;
use super::view::View;
use super::{Agent, FaultKind, LANES, Outcome, Problem, Settings, Slots};
use crate::builder::Program;
use crate::isa::barrier::Barriers;
use crate::isa::copy::Copies;
use crate::isa::mbarrier::Phases;
use crate::isa::wgmma::Products;

/// The address of a block's shared memory, which as on a GPU is not zero.
pub(crate) const SHARED_BASE: u64 = RESERVED_SHARED_BYTES as u64;

/// How idle a warp gets by polling once, where a turn of a loop counts 1.
const POLL_IDLENESS: u64 = 1 << 9;

/// What outlives a launch.
pub(crate) struct Device {
    pub instructions: u64,
    pub(super) settings: Settings,
    pub(super) memory: GlobalMemory,
    pub(super) random: SmallRng,
    /// Counts the events that could end a wait.
    pub(super) progress: u64,
    /// The launches that may still be running, each with its first agent.
    pub(super) launches: Vec<(Agent, Arc<Program>)>,
    next_agent: Agent,
}

impl Device {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            instructions: 0,
            memory: GlobalMemory::new(settings.memory_bytes),
            random: SmallRng::seed_from_u64(settings.seed),
            settings,
            progress: 0,
            launches: Vec::new(),
            next_agent: 1,
        }
    }

    /// The first of `count` unused agents.
    pub fn new_agents(&mut self, count: u32) -> Agent {
        self.next_agent += count;
        self.next_agent - count
    }

    pub fn toss_coin(&mut self) -> bool {
        self.random.random()
    }

    /// Takes all launches so far to have ended.
    pub(super) fn forget_launches(&mut self) {
        if !self.launches.is_empty() {
            self.launches.clear();
            self.next_agent = 1;
            self.memory.forget_accesses();
        }
    }
}

/// What is fixed for a launch.
pub(crate) struct Grid<'a> {
    pub blocks: [u32; 3],
    pub parameter: &'a [u8],
    pub(super) program: &'a Program,
    pub(super) slots: &'a Slots,
    pub(super) first_agent: Agent,
}

/// What the warps of a block share.
pub(crate) struct Block {
    pub index: [u32; 3],
    pub barriers: Barriers,
    pub mbarriers: Vec<Phases>,
    pub(super) shared: Region,
    /// Its warps.
    pub(super) agents: Range<Agent>,
}

/// What a warp has to itself.
pub(crate) struct WarpState {
    /// Its place in its block.
    pub index: usize,
    /// The lanes that execute the next instruction.
    pub active: u32,
    /// The lanes that entered each branch or loop that it is in.
    pub enclosing_lanes: Vec<u32>,
    pub view: View,
    pub copies: Copies,
    pub products: Products,
    pub(super) slots: Vec<Slot>,
    /// The next instruction, and the source line of the current one.
    pub(super) next: usize,
    pub(super) site: u16,
    /// How many more instructions it may execute before another warp has a turn.
    pub(super) turn: u32,
    /// How long it has polled or looped since the device's progress was `seen_progress`.
    pub(super) idleness: u64,
    pub(super) seen_progress: u64,
    /// The source line at which it last polled.
    pub(super) polling_site: Option<u16>,
}

impl WarpState {
    pub(super) fn new(index: usize, agent: Agent, slots: &Slots) -> Self {
        Self {
            index,
            active: u32::MAX,
            enclosing_lanes: Vec::new(),
            view: View::new(agent),
            copies: Copies::default(),
            products: Products::default(),
            slots: vec![Slot::default(); slots.len],
            next: 0,
            site: 0,
            turn: 0,
            idleness: 0,
            seen_progress: 0,
            polling_site: None,
        }
    }

    /// A lane's place in the block.
    pub fn thread(&self, lane: usize) -> u32 {
        (self.index * LANES + lane) as u32
    }
}

/// A warp whose turn it is, with all that it can reach.
pub(crate) struct Warp<'a> {
    pub state: &'a mut WarpState,
    pub block: &'a mut Block,
    pub grid: &'a Grid<'a>,
    pub device: &'a mut Device,
}

impl Warp<'_> {
    /// Executes instructions until its turn or the kernel ends.
    pub(super) fn take_turn(&mut self, instructions: u32) -> Outcome {
        self.state.turn = instructions;
        while self.state.turn > 0
            && let Some(instruction) = self.grid.program.instructions.get(self.state.next)
        {
            self.state.turn -= 1;
            self.state.next += 1;
            self.state.site = instruction.site;
            self.device.instructions += 1;
            (instruction.meaning)(self)?;
        }
        if std::mem::replace(&mut self.state.seen_progress, self.device.progress)
            != self.device.progress
        {
            self.state.idleness = 0;
        }
        Ok(())
    }

    pub fn first_lane(&self) -> usize {
        self.state.active.trailing_zeros() as usize
    }

    pub fn require_every_lane(&self) -> Outcome {
        if self.state.active == u32::MAX {
            return Ok(());
        }
        let detail = format!(
            "only lanes {:#010x} reach an instruction that needs the whole warp",
            self.state.active
        );
        Err(Problem::new(FaultKind::Divergence, self.first_lane(), detail))
    }

    /// Goes on with `lanes`; if there are none, from `label`.
    pub fn continue_with(&mut self, lanes: u32, label: usize) {
        self.state.active = lanes;
        if lanes == 0 {
            self.state.next = self.grid.program.labels[label];
        }
    }

    /// Goes back to `label` with those of `lanes` that are active, if any are.
    pub fn repeat_with(&mut self, lanes: u32, label: usize) {
        if self.state.active & lanes != 0 {
            self.state.active &= lanes;
            self.state.next = self.grid.program.labels[label];
            self.state.idleness += 1;
        }
    }

    /// Ends its turn, since it may be waiting for another warp.
    pub fn pause(&mut self) {
        self.state.turn = 0;
        self.state.polling_site = Some(self.state.site);
        self.state.idleness += POLL_IDLENESS;
    }

    /// Ends its turn, and executes the current instruction again in the next.
    pub fn retry(&mut self) {
        self.state.next -= 1;
        self.pause();
    }

    /// Records an event that could end another warp's wait.
    pub fn note_progress(&mut self) {
        self.device.progress += 1;
    }
}
