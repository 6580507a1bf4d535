//! Runs a launch's blocks and warps in a seeded random order, and notices when none can go on.

use std::collections::BTreeSet;

use rand::RngExt;
use rand::seq::SliceRandom;

use super::memory::Region;
use super::warp::{Block, Device, Grid, Warp, WarpState};
use super::{Fault, FaultKind, Problem};
use crate::Kernel;
use crate::isa::barrier::Barriers;
use crate::isa::warp::WARP_LANES;

/// A turn is a random power of two of instructions, up to this exponent.
const MAX_TURN_EXPONENT: u32 = 12;

/// It is a deadlock when every warp has been this idle, with no store, arrival or exit anywhere: some
/// four million turns of a loop, or eight thousand polls.
const DEADLOCK_IDLENESS: u64 = 1 << 22;

/// A block on a multiprocessor, with the warps that have not ended.
struct Resident {
    block: Block,
    warps: Vec<WarpState>,
}

pub(super) fn run(
    device: &mut Device,
    kernel: &Kernel,
    blocks: [u32; 3],
    parameter: &[u8],
    resident_blocks: u64,
) -> Result<(), Box<Fault>> {
    let first_agent = device.new_agents(1);
    device.launches.push((first_agent, kernel.program.clone()));
    let grid =
        Grid { blocks, parameter, program: &kernel.program, slots: &kernel.slots, first_agent };
    let mut queued = block_order(blocks, device);
    let mut residents = Vec::new();
    loop {
        let room = resident_blocks as usize - residents.len();
        residents
            .extend(queued.by_ref().take(room).map(|index| Resident::new(index, &grid, device)));
        if residents.is_empty() {
            return Ok(());
        }
        residents.shuffle(&mut device.random);
        for resident in &mut residents {
            resident.run_round(&grid, device)?;
        }
        residents.retain(|resident| !resident.warps.is_empty());
        let stuck = |warp: &WarpState| {
            warp.seen_progress == device.progress && warp.idleness > DEADLOCK_IDLENESS
        };
        if !residents.is_empty() && residents.iter().flat_map(|resident| &resident.warps).all(stuck)
        {
            return Err(deadlock(&residents, &grid));
        }
    }
}

/// Every block's index, forwards or backwards from a random one.
fn block_order(blocks: [u32; 3], device: &mut Device) -> impl Iterator<Item = [u32; 3]> + use<> {
    let [x, y, z] = blocks.map(u64::from);
    let total = x * y * z;
    let (first, backwards) = (device.random.random_range(0..total), device.toss_coin());
    (0..total).map(move |step| {
        let linear = (first + if backwards { total - step } else { step }) % total;
        [linear % x, linear / x % y, linear / (x * y)].map(|index| index as u32)
    })
}

impl Resident {
    fn new(index: [u32; 3], grid: &Grid, device: &mut Device) -> Self {
        let warps = grid.program.entry.threads / WARP_LANES;
        let first_agent = device.new_agents(warps);
        let agents = first_agent..first_agent + warps;
        let warps = agents
            .clone()
            .enumerate()
            .map(|(index, agent)| WarpState::new(index, agent, grid.slots))
            .collect();
        let shared = Region::poisoned(grid.program.shared_bytes as usize)
            .expect("the host has room for shared memory");
        let block =
            Block { index, barriers: Barriers::default(), mbarriers: Vec::new(), shared, agents };
        Self { block, warps }
    }

    /// Gives each warp a turn.
    fn run_round(&mut self, grid: &Grid, device: &mut Device) -> Result<(), Box<Fault>> {
        let Self { block, warps } = self;
        warps.shuffle(&mut device.random);
        for state in warps.iter_mut() {
            let turn = 1 << device.random.random_range(0..=MAX_TURN_EXPONENT);
            let outcome = Warp { state, block, grid, device }.take_turn(turn);
            outcome.map_err(|problem| fault(*problem, state, block, grid))?;
        }
        let ended = |warp: &mut WarpState| warp.next == grid.program.instructions.len();
        let Some(last) = warps.extract_if(.., ended).last() else { return Ok(()) };
        device.progress += 1;
        if warps.is_empty() && block.mbarriers.iter().any(|barrier| barrier.awaits_bulk_copy()) {
            let detail = "the block ends with a bulk copy in flight, which would land in another block's memory";
            return Err(fault(*Problem::new(FaultKind::Misuse, 0, detail), &last, block, grid));
        }
        Ok(())
    }

    /// Whether some of its warps have ended, and the rest wait for them at barriers.
    fn is_deserted(&self) -> bool {
        self.warps.len() < self.block.agents.len()
            && self.warps.iter().all(|warp| self.block.barriers.holds(warp.index))
    }
}

fn deadlock(residents: &[Resident], grid: &Grid) -> Box<Fault> {
    let line =
        |warp: &WarpState| grid.program.sites[usize::from(warp.polling_site.unwrap_or(warp.site))];
    let (resident, kind, detail) = match residents.iter().find(|resident| resident.is_deserted()) {
        Some(resident) => (
            resident,
            FaultKind::Divergence,
            "the warps that this barrier waits for have ended".into(),
        ),
        None => {
            let warps = residents.iter().flat_map(|resident| &resident.warps);
            let lines: BTreeSet<_> = warps.map(|warp| line(warp).to_string()).collect();
            let lines = Vec::from_iter(lines).join(", ");
            (
                &residents[0],
                FaultKind::Deadlock,
                format!("every running warp waits for ever, at {lines}"),
            )
        }
    };
    let warp = &resident.warps[0];
    let lane = warp.active.trailing_zeros() as usize % WARP_LANES as usize;
    Box::new(Fault {
        source_line: line(warp),
        ..*fault(Problem { kind, lane, detail }, warp, &resident.block, grid)
    })
}

fn fault(
    Problem { kind, lane, detail }: Problem,
    warp: &WarpState,
    block: &Block,
    grid: &Grid,
) -> Box<Fault> {
    Box::new(Fault {
        kind,
        kernel: grid.program.entry.name.clone(),
        block: block.index,
        thread: warp.thread(lane),
        source_line: grid.program.sites[usize::from(warp.site)],
        detail,
    })
}
