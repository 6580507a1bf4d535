//! Work for the device as values, to run at once or to record and replay.

use std::sync::Arc;

use warpweld_core::Result;
use warpweld_ptx::Feature;

use super::Gpu;
use super::device::{Loaded, Replay};
use super::memory::{Allocation, HostAllocation};

/// A compiled kernel with its grid and its argument, from [`Compiled::launch`](super::Compiled::launch).
///
/// It holds addresses, not buffers: whoever keeps a launch must keep the buffers that it names.
#[derive(Clone)]
pub struct Launch {
    pub(super) kernel: Loaded,
    pub(super) grid: [u32; 3],
    pub(super) argument: Vec<u8>,
    pub(super) dependent: bool,
    pub(super) cooperative: bool,
}

impl Launch {
    /// Lets it start while the launch before it in the same list still runs, on targets that can.
    /// The kernel must wait for that launch before it touches what any launch of the list writes.
    pub fn dependent(self) -> Self {
        Self { dependent: true, ..self }
    }

    /// Has all its blocks run at once, so that they may wait for each other. If they cannot, the
    /// launch fails.
    pub fn cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }
}

/// A copy between a [`Pinned`](super::Pinned) array and a buffer. It keeps both alive.
#[derive(Clone)]
pub struct Transfer {
    pub(super) host: Arc<HostAllocation>,
    pub(super) device: Arc<Allocation>,
    pub(super) bytes: usize,
}

/// One piece of queued work.
#[derive(Clone)]
pub enum Command {
    /// Runs a kernel.
    Launch(Launch),
    /// Copies from the host to the device.
    Upload(Transfer),
    /// Copies from the device to the host.
    Download(Transfer),
}

impl From<Launch> for Command {
    fn from(launch: Launch) -> Self {
        Self::Launch(launch)
    }
}

/// Recorded commands. Replaying them costs the host one call, and leaves the device no gaps.
pub struct Graph {
    replay: Replay,
    /// Keeps the kernels and the copied memory alive.
    _commands: Vec<Command>,
}

impl Graph {
    /// Queues the commands again.
    pub fn replay(&self) -> Result<()> {
        (self.replay)()
    }
}

impl Gpu {
    /// Queues commands, in order.
    pub fn run(&self, commands: impl IntoIterator<Item: Into<Command>>) -> Result<()> {
        self.device.run(&self.schedule(commands))
    }

    /// Records commands without running them.
    pub fn record(&self, commands: impl IntoIterator<Item: Into<Command>>) -> Result<Graph> {
        let commands = self.schedule(commands);
        Ok(Graph { replay: self.device.clone().record(&commands)?, _commands: commands })
    }

    /// Drops commands that do nothing, and makes ordinary the launches that can overlap nothing.
    fn schedule(&self, commands: impl IntoIterator<Item: Into<Command>>) -> Vec<Command> {
        let mut commands: Vec<Command> = commands.into_iter().map(Into::into).collect();
        commands.retain(|command| match command {
            Command::Launch(launch) => !launch.grid.contains(&0),
            Command::Upload(copy) | Command::Download(copy) => copy.bytes > 0,
        });
        let can_overlap = self.properties().target.has(Feature::DependentLaunch);
        let mut follows_launch = false;
        for command in &mut commands {
            if let Command::Launch(launch) = command {
                launch.dependent &= can_overlap && follows_launch;
            }
            follows_launch = matches!(command, Command::Launch(_));
        }
        commands
    }
}
