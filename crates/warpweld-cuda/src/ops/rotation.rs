//! Rope and appending to the cache, in any combination, as one kernel. Memory limits it.
//!
//! A thread takes two vectors that hold whole pairs, from the same place in a few neighbouring
//! heads of one token, so that it finds their angles once.

use arrayvec::ArrayVec;
use warpweld_core::Result;
use warpweld_core::op::{Angles, DType, Rotation, Tensor};
use warpweld_core::plan::Pairing;
use warpweld_ptx::prelude::*;

use super::places::{Locator, PlaceArgs};
use super::queue::{Queue, begin, blocks_for, entry, grid_thread};
use super::vector::Vector;
use super::view::{Format, Strided, View, widest};
use crate::real::Real;
use crate::rotary::{exact_sine_and_cosine, sine_and_cosine, turn};
use crate::runtime::KernelSpec;

const THREADS: u32 = 128;
/// The heads that a thread takes when there is plenty of work.
const USUAL_HEADS: u32 = 2;

pub fn queue(queue: &mut Queue, op: &Rotation, outputs: &[Tensor]) -> Result<()> {
    let ([batches, tokens, dim], dtype) = (op.sizes(), op.parts[0].input.dtype());
    let pairs = op.turn.as_ref().map_or(0, |turn| turn.pairs());
    let (width, wide) = (widest(dtype, dim | pairs), queue.precise || dtype == DType::F64);
    let (locator, places) = Locator::new(&op.places, op.cache());
    let mut args = RotationArgs {
        places,
        batches: batches as u32,
        tokens: tokens as u32,
        ..Default::default()
    };
    let enter = |view: View, place: &mut Strided| {
        *place = view.strided();
        view.format(width)
    };
    let by_token = |tensor: &Tensor| View { layout: op.by_token(tensor), ..tensor.into() };
    let parts =
        op.with_outputs(outputs).zip(&mut args.parts).map(|((part, output), [from, to, cache])| {
            Part {
                heads: by_token(&part.input).sizes()[2] as u32,
                input: enter(by_token(&part.input), from),
                output: output.map(|output| enter(by_token(output), to)),
                cache: part.cache.as_ref().map(|tensor| enter(tensor.into(), cache)),
            }
        });
    let parts: ArrayVec<_, 3> = parts.collect();
    let [first, second] = &mut args.angles;
    let angles = op.turn.as_ref().filter(|_| pairs > 0).map(|turn| match &turn.angles {
        Angles::Tables([cos, sin]) => {
            Source::Tables([enter(cos.into(), first), enter(sin.into(), second)])
        }
        Angles::Frequencies { radians, .. } if wide => {
            Source::Radians(enter(radians.into(), first))
        }
        Angles::Frequencies { turns, .. } => {
            first.start = Address::new(turns.address());
            Source::Turns
        }
    });
    let mut kernel = RotationKernel {
        parts,
        dim: dim as u32,
        pairs: pairs as u32,
        pairing: op.turn.as_ref().map_or(Pairing::Halves, |turn| turn.pairing),
        angles,
        locator,
        width,
        thread_heads: 1,
        wide,
    };
    if batches * tokens * kernel.token_threads() > queue.multiprocessors() * 2048 {
        kernel.thread_heads = USUAL_HEADS;
    }
    queue.launch(&kernel, blocks_for(batches * tokens * kernel.token_threads(), THREADS)?, &args)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Part {
    heads: u32,
    input: Format,
    output: Option<Format>,
    cache: Option<Format>,
}

/// Where the angles come from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Tables([Format; 2]),
    Radians(Format),
    Turns,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct RotationKernel {
    parts: ArrayVec<Part, 3>,
    dim: u32,
    pairs: u32,
    pairing: Pairing,
    angles: Option<Source>,
    locator: Locator,
    width: u32,
    thread_heads: u32,
    /// Whether it computes in f64.
    wide: bool,
}

record! {
    struct RotationArgs {
        batches: u32,
        tokens: u32,
        places: PlaceArgs,
        angles: [Strided; 2],
        /// Each part's input and output as `[B, T, H, D]`, and its cache.
        parts: [[Strided; 3]; 3],
    }
}

/// What a thread works on.
struct Share {
    batch: Val<u32>,
    token: Val<u32>,
    first_head: Val<u32>,
    /// Which two vectors of each head.
    item: Val<u32>,
}

impl KernelSpec for RotationKernel {
    type Args = RotationArgs;

    fn build(&self, target: Target) -> Kernel {
        let entry = entry("rotation", target, THREADS, if self.wide { 255 } else { 80 });
        Kernel::build(entry, |args: RotationArgs<Traced>| {
            let (thread, token_threads) = (grid_thread(), self.token_threads() as u32);
            let (row, place) = (thread / token_threads, thread % token_threads);
            let (batch, token) = (row / args.tokens, row % args.tokens);
            let (mut group, item) = (place / self.head_threads(), place % self.head_threads());
            begin();
            for (part, tensors) in self.parts.iter().zip(&args.parts) {
                let groups = part.heads.div_ceil(self.thread_heads);
                when(batch.lt(args.batches) & group.lt(groups), || {
                    let share = Share { batch, token, first_head: group * self.thread_heads, item };
                    let emit = if self.wide { Self::emit::<f64> } else { Self::emit::<f32> };
                    emit(self, &args, (part, tensors), &share);
                });
                group -= groups;
            }
        })
    }
}

impl RotationKernel {
    fn head_threads(&self) -> u32 {
        self.dim.div_ceil(2 * self.width)
    }

    fn token_threads(&self) -> usize {
        let groups = self.parts.iter().map(|part| part.heads.div_ceil(self.thread_heads) as usize);
        groups.sum::<usize>() * self.head_threads() as usize
    }

    fn emit<F: Real>(
        &self,
        args: &RotationArgs<Traced>,
        (part, [from, to, cache]): (&Part, &[Strided<Traced>; 3]),
        share: &Share,
    ) {
        let (&Share { batch, token, item, .. }, width) = (share, self.width);
        let angles = self.angles.filter(|_| part.output.is_some());
        // A plain copy is cut like halves, which puts neighbouring lanes on neighbouring vectors.
        let (pairs, pairing) = match angles {
            Some(_) => (self.pairs, self.pairing),
            None => (self.dim / (2 * width) * width, Pairing::Halves),
        };
        let has_pairs = if 2 * pairs == self.dim { true.into() } else { item.lt(pairs / width) };
        let mut columns = [item * (2 * width), item * (2 * width) + width];
        if pairing == Pairing::Halves {
            columns = [0, 1]
                .map(|half| select(has_pairs, item * width + half * pairs, columns[half as usize]));
        }
        let exist = [true.into(), columns[1].lt(self.dim) | self.dim.is_multiple_of(2 * width)];

        let heads = (0..self.thread_heads).map(|later| share.first_head + later);
        let heads: Vec<_> = heads
            .map(|head| (head.lt(part.heads) | part.heads.is_multiple_of(self.thread_heads), head))
            .collect();
        let load = |&(has, head): &(Val<bool>, _)| {
            let line = from.line(part.input, [batch, token, head]);
            [0, 1].map(|half| line.load(has & exist[half], columns[half], width))
        };
        let loaded: Vec<_> = heads.iter().map(load).collect();
        let run = self.locator.run(&args.places, args.tokens, |_, start| start.le(token));
        let position = self.locator.position(&args.places, &run, token);
        let slot =
            part.cache.map(|_| self.locator.slot(&args.places, batch + run.sequence, position));
        let angles =
            angles.map(|source| self.angles::<F>(source, args, has_pairs, share, position));

        for (&(has, head), mut vectors) in heads.iter().zip(loaded) {
            if let Some(angles) = &angles {
                let mut values = vectors.each_ref().map(Vector::values).concat();
                for (pair, &angle) in angles.iter().enumerate() {
                    turn(&mut values, pairing.places(pair, angles.len()), angle);
                }
                for (vector, values) in vectors.iter_mut().zip(values.chunks(angles.len())) {
                    *vector = Vector::of(vector.dtype, values).or_else(has_pairs, vector);
                }
            }
            let output = part.output.map(|format| (has, to.line(format, [batch, token, head])));
            let cached = part.cache.zip(slot).map(|(format, slot)| {
                (has & slot.exists, cache.line(format, [slot.page, head, slot.index]))
            });
            for (wanted, line) in output.into_iter().chain(cached) {
                (0..2).for_each(|half| {
                    line.store(wanted & exist[half], columns[half], &vectors[half])
                });
            }
        }
    }

    /// The sine and the cosine of each of this thread's pairs.
    fn angles<F: Real>(
        &self,
        source: Source,
        args: &RotationArgs<Traced>,
        wanted: Val<bool>,
        share: &Share,
        position: Val<u32>,
    ) -> Vec<[Val<F>; 2]> {
        let first = share.item * self.width;
        let load = |table: usize, format, row| {
            args.angles[table].line(format, [row]).load(wanted, first, self.width)
        };
        match source {
            Source::Tables(formats) => {
                let [cos, sin] = [0, 1].map(|table| load(table, formats[table], share.token));
                (0..cos.width).map(|pair| [sin.get(pair), cos.get(pair)]).collect()
            }
            Source::Radians(format) => {
                let angle = |radians| exact_sine_and_cosine(position, radians).map(Val::cast);
                load(0, format, 0.into()).values().into_iter().map(angle).collect()
            }
            Source::Turns => {
                let turns = args.angles[0].start.cast::<u32>() + first * 2;
                let words = |pair: u32| {
                    [0, 1].map(|word| (turns + (2 * pair + word)).load_if(wanted, 0u32))
                };
                (0..self.width)
                    .map(|pair| sine_and_cosine(position, words(pair)).map(Val::cast))
                    .collect()
            }
        }
    }
}
