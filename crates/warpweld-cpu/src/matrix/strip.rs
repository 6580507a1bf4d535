//! Where packed strips lie in memory, which sets how fast one token can read them.
//!
//! A core fetches only so far ahead in one run of addresses, and reads four runs side by side a third
//! faster than it reads one. So each slab is cut into *cells*, which are dealt out to four *streams*
//! in turn. What scales a strip's slabs is its *head*, in a fifth.
//!
//! A core also takes some tens of kilobytes to get up to speed in a new run. So strips lie in the
//! order in which their threads come to them, and a thread's streams run on from step to step.

use std::array;
use std::ops::{Index, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::pool::Pool;

pub const STREAMS: usize = 4;
/// The streams, and then the head.
const PARTS: usize = STREAMS + 1;

/// The sizes in a packed strip.
#[derive(Clone, Copy)]
pub struct Sizes {
    head_bytes: usize,
    cell_bytes: usize,
    /// The cells in a slab.
    cells: usize,
    pub slabs: usize,
}

impl Sizes {
    /// Those of a strip whose slabs are each so many `cells` of type `C`.
    pub fn new<C>(head_bytes: usize, cells: usize, slabs: usize) -> Self {
        Self { head_bytes, cell_bytes: size_of::<C>(), cells, slabs }
    }

    fn parts(self) -> [usize; PARTS] {
        array::from_fn(|part| match part {
            STREAMS => self.head_bytes,
            _ => self.slabs * dealt(self.cells, part) * self.cell_bytes,
        })
    }
}

/// How many of a slab's `cells` go to `stream`.
#[inline(always)]
fn dealt(cells: usize, stream: usize) -> usize {
    cells.saturating_sub(stream).div_ceil(STREAMS)
}

/// When a matrix is read: its strip `i` by task `first_task + i`, of the `tasks` of a job.
#[derive(Clone, Copy)]
pub struct Turn {
    pub job: usize,
    pub first_task: usize,
    pub tasks: usize,
}

/// Where a matrix's strips lie in a buffer. No two strips share a byte.
pub struct Place {
    slabs: usize,
    lengths: [usize; PARTS],
    starts: Vec<[usize; PARTS]>,
}

impl Place {
    /// Places matrices of so many strips, and gives the bytes that they take in all.
    pub fn all(pool: &Pool, matrices: &[(usize, Sizes, Turn)]) -> (Vec<Self>, usize) {
        let (mut places, mut order, mut totals) = (Vec::new(), Vec::new(), [0; PARTS]);
        for (matrix, &(strips, sizes, Turn { job, first_task, tasks })) in
            matrices.iter().enumerate()
        {
            let lengths = sizes.parts();
            totals = array::from_fn(|part| totals[part] + strips * lengths[part]);
            places.push(Self { slabs: sizes.slabs, lengths, starts: Vec::with_capacity(strips) });
            let turn = |task| (pool.owner(task, tasks), job, task, matrix);
            order.extend((first_task..first_task + strips).map(turn));
        }
        order.sort_unstable();
        let mut next: [usize; PARTS] = array::from_fn(|part| totals[..part].iter().sum());
        for (.., matrix) in order {
            let place = &mut places[matrix];
            place.starts.push(next);
            next = array::from_fn(|part| next[part] + place.lengths[part]);
        }
        (places, totals.iter().sum())
    }

    /// A strip, given the bytes in each range of the buffer.
    #[inline(always)]
    pub fn strip<T>(&self, index: usize, bytes: impl Fn(Range<usize>) -> T) -> Strip<T> {
        let starts = &self.starts[index];
        let part = |part: usize| bytes(starts[part]..starts[part] + self.lengths[part]);
        Strip { head: part(STREAMS), streams: array::from_fn(part), slabs: self.slabs }
    }
}

/// A packed strip's bytes.
pub struct Strip<T> {
    pub head: T,
    streams: [T; STREAMS],
    pub slabs: usize,
}

impl<'a> Strip<&'a [u8]> {
    /// Slab `index`, given the number of its cells so that it may be a constant.
    #[inline(always)]
    pub fn slab<C: Pod>(&self, index: usize, cells: usize) -> Cells<&'a [C]> {
        let mut slab = [&[][..]; STREAMS];
        for (stream, part) in slab.iter_mut().enumerate() {
            let bytes = dealt(cells, stream) * size_of::<C>();
            *part = cast_slice(&self.streams[stream][index * bytes..][..bytes]);
        }
        Cells(slab)
    }
}

impl Strip<&mut [u8]> {
    /// The same, to be written.
    #[inline(always)]
    pub fn slab_mut<C: Pod>(&mut self, index: usize, cells: usize) -> Cells<&mut [C]> {
        let mut slab: [&mut [C]; STREAMS] = Default::default();
        for (stream, (part, whole)) in slab.iter_mut().zip(&mut self.streams).enumerate() {
            let bytes = dealt(cells, stream) * size_of::<C>();
            *part = cast_slice_mut(&mut whole[index * bytes..][..bytes]);
        }
        Cells(slab)
    }
}

/// One slab's cells in each stream. It is indexed by their order in the slab.
#[derive(Clone, Copy)]
pub struct Cells<T>(pub [T; STREAMS]);

impl<C> Index<usize> for Cells<&[C]> {
    type Output = C;

    #[inline(always)]
    fn index(&self, cell: usize) -> &C {
        &self.0[cell % STREAMS][cell / STREAMS]
    }
}

impl<C: Copy> Cells<&mut [C]> {
    /// Sets the cells from `first` on.
    #[inline(always)]
    pub fn set(&mut self, first: usize, values: &[C]) {
        for (cell, &value) in (first..).zip(values) {
            self.0[cell % STREAMS][cell / STREAMS] = value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stream_runs_on_through_a_threads_tasks_and_then_the_next_threads() {
        let turn = |job, first_task, tasks| Turn { job, first_task, tasks };
        // Two matrices share the tasks of one job, and two follow each other in the next.
        let matrices = [
            (2, Sizes::new::<u32>(6, 5, 3), turn(1, 1, 3)),
            (2, Sizes::new::<u64>(0, 2, 7), turn(0, 0, 2)),
            (2, Sizes::new::<u32>(2, 8, 1), turn(0, 0, 2)),
            (1, Sizes::new::<u32>(6, 5, 3), turn(1, 0, 3)),
        ];
        let (places, bytes) = Place::all(&Pool::new(2).unwrap(), &matrices);
        let order = [(1, 0), (2, 0), (3, 0), (0, 0), (1, 1), (2, 1), (0, 1)];
        let mut end = 0;
        for part in 0..PARTS {
            for (matrix, strip) in order {
                let Strip { head, streams, .. } = places[matrix].strip(strip, |range| range);
                let range = streams.get(part).unwrap_or(&head);
                assert_eq!(range.start, end, "part {part} of strip {strip} of matrix {matrix}");
                end = range.end;
            }
        }
        assert_eq!(end, bytes);
    }
}
