//! Where a call's launches go: to the device, or into a recording.

use warpweld_core::op::{DType, Foreign, Layout, Shape};
use warpweld_core::{Error, Result};
use warpweld_ptx::prelude::*;

use super::view::View;
use crate::product::{Meeting, SplitSums};
use crate::runtime::{Buffer, Compiled, Gpu, KernelSpec, Launch, Start};

/// The memory through which the launches of one call talk to each other.
#[derive(Default)]
pub struct Workspace {
    /// The last is the largest, and the others are kept only for recorded launches.
    buffers: Vec<Buffer<u8>>,
    split_sums: Option<SplitSums>,
}

pub struct Queue<'a> {
    pub gpu: &'a Gpu,
    pub precise: bool,
    pub workspace: &'a mut Workspace,
    pub recording: Option<&'a mut Vec<Launch>>,
}

impl Queue<'_> {
    pub fn multiprocessors(&self) -> usize {
        self.gpu.properties().multiprocessors
    }

    /// Launches a kernel that starts as [`begin`] does.
    pub fn launch<S: KernelSpec>(&mut self, spec: &S, blocks: usize, args: &S::Args) -> Result<()> {
        self.start(&self.gpu.compile(spec)?, blocks, args, Start::Early)
    }

    pub fn start<A: Record>(
        &mut self,
        kernel: &Compiled<A>,
        blocks: usize,
        args: &A,
        start: Start,
    ) -> Result<()> {
        if blocks > i32::MAX as usize {
            return Err(Error::Unsupported(format!("a launch cannot have {blocks} blocks")));
        }
        let grid = [blocks as u32, 1, 1];
        match &mut self.recording {
            None if blocks == 0 => {}
            None => self.gpu.launch(kernel, grid, args, start)?,
            Some(launches) => launches.push(match start {
                Start::Early => kernel.launch(grid, args).dependent(),
                Start::Together => kernel.launch(grid, args).cooperative(),
            }),
        }
        Ok(())
    }

    pub fn foreign(&mut self, name: &'static str, op: &Foreign) -> Result<()> {
        let launch = op.launch.downcast_ref::<Launch>().cloned();
        let launch = launch.ok_or_else(|| Error::invalid(name, "it is no launch for a GPU"))?;
        match &mut self.recording {
            Some(launches) => launches.push(launch),
            None => self.gpu.run([launch])?,
        }
        Ok(())
    }

    /// Where the blocks of a product meet.
    pub fn meeting(&mut self) -> Result<Meeting> {
        Ok(match &mut self.workspace.split_sums {
            Some(sums) => sums.meeting(),
            none => none.insert(SplitSums::new(self.gpu)?).meeting(),
        })
    }

    /// Dense arrays that hold anything. They are this call's until it asks again.
    pub fn scratch<const N: usize>(&mut self, arrays: [(DType, &[usize]); N]) -> Result<[View; N]> {
        let (mut views, mut bytes) = ([View::nothing(); N], 0);
        for (view, (dtype, shape)) in views.iter_mut().zip(arrays) {
            *view =
                View { address: bytes as u64, dtype, layout: Layout::dense(Shape::new(shape)?) };
            bytes += (view.layout.shape.count() * dtype.bytes()).next_multiple_of(256);
        }
        let buffers = &mut self.workspace.buffers;
        if buffers.last().is_none_or(|buffer| buffer.len() < bytes) {
            if self.recording.is_none() {
                buffers.clear();
            }
            buffers.push(self.gpu.allocate(bytes.next_power_of_two())?);
        }
        let start = buffers[buffers.len() - 1].address().get();
        Ok(views.map(|view| View { address: start + view.address, ..view }))
    }
}

/// Lets the next launch start, and waits for the one before.
pub fn begin() {
    launch_dependents();
    wait_for_previous_launch();
}

/// An entry that leaves each thread `registers` registers at least.
pub fn entry(name: &str, target: Target, threads: u32, registers: u32) -> Entry {
    const REGISTERS: u32 = 1 << 16;
    Entry::new(name, target, threads)
        .with_min_blocks((REGISTERS / registers / threads).clamp(1, 16))
}

/// This thread's place in a grid of fewer than 2³² threads.
pub fn grid_thread() -> Val<u32> {
    block_index(Axis::X) * block_threads() + thread_index()
}

/// The blocks of `block_threads` that hold `threads`, if [`grid_thread`] can number them.
pub fn blocks_for(threads: usize, block_threads: u32) -> Result<usize> {
    if threads > (u32::MAX - block_threads) as usize {
        return Err(Error::Unsupported(format!("a launch cannot have {threads} threads")));
    }
    Ok(threads.div_ceil(block_threads as usize))
}
