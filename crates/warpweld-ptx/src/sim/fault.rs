//! What can go wrong on the simulated device.

use std::fmt;
use std::panic::Location;

/// Why a call to the simulator failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An allocation did not fit.
    #[error("out of device memory: {requested_bytes} bytes are needed and {free_bytes} are free")]
    OutOfMemory {
        /// The size of the allocation.
        requested_bytes: u64,
        /// What the device had left.
        free_bytes: u64,
    },
    /// The host named memory that is not inside one allocation, or freed what is not one.
    #[error("no device allocation holds the {bytes} bytes at {address:#x}")]
    Unallocated {
        /// The first byte.
        address: u64,
        /// How many bytes.
        bytes: u64,
    },
    /// A launch was refused before it began.
    #[error("cannot launch {kernel}: {reason}")]
    Refused {
        /// The kernel's name.
        kernel: String,
        /// What was wrong.
        reason: String,
    },
    /// A kernel went wrong.
    #[error(transparent)]
    Fault(Box<Fault>),
}

/// Something that a thread did wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind} in {kernel}, block {block:?}, thread {thread}, at {source_line}: {detail}")]
pub struct Fault {
    /// What kind of thing.
    pub kind: FaultKind,
    /// The kernel's name.
    pub kernel: String,
    /// The block's place in the grid.
    pub block: [u32; 3],
    /// The thread's place in the block.
    pub thread: u32,
    /// The Rust code that emitted the instruction.
    pub source_line: &'static Location<'static>,
    /// The address, the other party to a race, or whatever else there is to say.
    pub detail: String,
}

/// The kinds of [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// An access outside an allocation, or outside the block's shared memory.
    OutOfBounds,
    /// An address or a size that is no multiple of what the instruction needs.
    Misaligned,
    /// Two accesses to shared memory, one of them a write, that nothing orders.
    SharedRace,
    /// The same in global memory, within one launch.
    GlobalRace,
    /// An access that conflicts with an earlier launch, and does not follow the wait for it.
    LaunchRace,
    /// An ordinary write and then a bulk copy or `wgmma`, with no proxy fence between them.
    MissingProxyFence,
    /// A barrier or a warp's instruction that only some of its threads reach.
    Divergence,
    /// Every warp waits or spins, and nothing changes.
    Deadlock,
    /// A breach of some other rule of an instruction.
    Misuse,
    /// The kernel called `trap`.
    Trap,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfBounds => "out-of-bounds access",
            Self::Misaligned => "misaligned access",
            Self::SharedRace => "shared-memory race",
            Self::GlobalRace => "global-memory race",
            Self::LaunchRace => "race with an earlier launch",
            Self::MissingProxyFence => "missing proxy fence",
            Self::Divergence => "divergent synchronisation",
            Self::Deadlock => "deadlock",
            Self::Misuse => "misused instruction",
            Self::Trap => "trap",
        })
    }
}

/// A fault, as far as the instruction that meets it knows.
pub(crate) struct Problem {
    pub kind: FaultKind,
    pub lane: usize,
    pub detail: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Box<Problem>>;

impl Problem {
    #[cold]
    pub fn new(kind: FaultKind, lane: usize, detail: impl Into<String>) -> Box<Self> {
        Box::new(Self { kind, lane, detail: detail.into() })
    }
}
