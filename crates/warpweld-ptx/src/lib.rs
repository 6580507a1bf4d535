//! A typed language for GPU kernels, with a PTX printer and a simulator.
//!
//! A kernel is a Rust closure that runs once, in [`Kernel::build`]. Arithmetic on a [`Val`] records an
//! instruction, so a Rust `for` unrolls and a Rust `if` specialises, while [`for_range`] and [`when`]
//! loop and branch on the device. The result prints as PTX for the driver, or runs in the [`sim`]ulator.
//!
//! ```
//! use warpweld_ptx::prelude::*;
//! use warpweld_ptx::sim::{Launch, Settings, Simulator};
//!
//! record! {
//!     pub struct Scale { values: Address<f32>, len: u32, factor: f32 }
//! }
//!
//! let entry = Entry::new("scale", Target::Sm80, 128);
//! let kernel = Kernel::build(entry, |args: Scale<Traced>| {
//!     for_range(thread_index(), args.len, block_threads(), |i| {
//!         let value = args.values + i;
//!         value.store(value.load() * args.factor);
//!     });
//! });
//! assert!(kernel.ptx().contains("mul.rn.f32"));
//!
//! let mut gpu = Simulator::new(Settings::default());
//! let values = gpu.allocate(4)?;
//! gpu.write(values, &1.5f32.to_le_bytes())?;
//! let args = Scale { values: Address::new(values), len: 1, factor: 2.0 };
//! gpu.launch(&kernel, [1, 1, 1], &args.to_bytes(), Launch::default())?;
//! let mut result = [0; 4];
//! gpu.read(values, &mut result)?;
//! assert_eq!(f32::from_le_bytes(result), 3.0);
//! # Ok::<(), warpweld_ptx::sim::Error>(())
//! ```
//!
//! Misusing the language (an instruction that the target lacks, a value that escapes its branch) is a
//! bug in the kernel's author's code, and panics while the kernel is built.
//!
//! [`Val`]: prelude::Val
//! [`for_range`]: prelude::for_range
//! [`when`]: prelude::when

mod builder;
mod instruction;
mod isa;
mod kernel;
mod pointer;
pub mod ptxas;
mod record;
mod shared;
pub mod sim;
mod target;
mod types;
mod value;

pub use kernel::{Entry, Kernel};
pub use record::{Address, Host, Layout, Record, Side, Source, Traced, Twin};
pub use target::{Feature, Target};

/// Everything that a kernel is written with.
pub mod prelude {
    pub use half::{bf16, f16};

    pub use crate::builder::{block_threads, target};
    pub use crate::isa::atomic::{Atomic, fence};
    pub use crate::isa::barrier::{Barrier, sync_block};
    pub use crate::isa::compare::select;
    pub use crate::isa::control::{
        do_while, for_range, for_range_rolled, if_else, repeat_while, trap, when,
    };
    pub use crate::isa::copy::{
        Eviction, bulk_copy, bulk_prefetch, commit_copies, copy_async, copy_async_evicting,
        copy_async_or_zero, fence_proxy_async, wait_copies,
    };
    pub use crate::isa::launch::{launch_dependents, wait_for_previous_launch};
    pub use crate::isa::matrix::{
        load_matrices, load_matrices_transposed, mma, mma_bf16, mma_bytes, transpose_matrix,
    };
    pub use crate::isa::mbarrier::{Mbarrier, fence_mbarrier_init};
    pub use crate::isa::operators::{Arithmetic, Bitwise, Integer, Number};
    pub use crate::isa::special::{
        Axis, block_index, global_timer_ns, grid_blocks, lane_index, sleep_ns, thread_index,
        warp_index,
    };
    pub use crate::isa::variable::Var;
    pub use crate::isa::warp::{WARP_LANES, ballot, elect_lane, sync_warp, vote_all, vote_any};
    pub use crate::isa::wgmma::{
        SwizzledTile, grow_registers, shrink_registers, wgmma, wgmma_commit, wgmma_fence,
        wgmma_wait,
    };
    pub use crate::pointer::{Global, Offset, Ptr, Scope, Shared, Space};
    pub use crate::shared::SharedMemory;
    pub use crate::types::{F16x2, Scalar, Value};
    pub use crate::value::Val;
    pub use crate::{Address, Entry, Feature, Host, Kernel, Record, Target, Traced, record};
}
