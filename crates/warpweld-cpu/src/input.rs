//! The input of a product: activations, normalised if need be, in the forms that its weights take.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::lanes::{LANES, Lanes, Norm, ROUNDER};
use crate::memory::{Buffer, Disjoint};
use crate::pool::Pool;
use crate::simd::Simd;

const TASK_TOKENS: usize = 8;

/// The offsets that weights' codes have: the stored code that stands for zero, and the columns of
/// a slab that one dot product covers. Applying them here, once, spares every product the work.
const OFFSETS: [(i32, Range<usize>); 5] =
    [(8, 0..32), (16, 0..32), (128, 0..32), (32, 0..16), (32, 16..32)];

/// One token's values in one slab, rounded to int8.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    /// From −127 to 127, in the fours that one lane of a dot product takes.
    pub codes: [[i8; 4]; LANES / 4],
    /// What the codes are multiplied by. It is not finite if a value was not.
    pub scale: f32,
    /// Minus the sum of the codes, which the weights' minimum is multiplied by.
    pub negated_sum: f32,
    /// Minus the sum of the codes, times the zero, for each of [`OFFSETS`].
    pub corrections: [i32; OFFSETS.len()],
}

impl Group {
    /// Which of the corrections is for `width` columns from `start`, of weights with this `zero`.
    pub const fn correction(zero: i32, start: usize, width: usize) -> usize {
        let mut index = 0;
        while index < OFFSETS.len() {
            let (known, columns) = &OFFSETS[index];
            if *known == zero && columns.start == start && columns.end == start + width {
                return index;
            }
            index += 1;
        }
        panic!("a block format's offset is missing from OFFSETS");
    }

    #[inline(always)]
    fn set(&mut self, values: &Lanes) {
        // Magnitudes order as their bits do, and that order puts NaN on top.
        let mut top = 1e-30f32.to_bits();
        for value in values {
            top = top.max(value.abs().to_bits());
        }
        let top = f32::from_bits(top);
        let factor = 127.0 / top;
        let mut codes = [0i8; LANES];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * factor + ROUNDER).to_bits() as i8;
        }
        let mut halves = [0i32; 2];
        for (sum, half) in halves.iter_mut().zip(codes.as_chunks::<16>().0) {
            *sum = half.iter().fold(0, |sum, &code| sum.wrapping_add(code.into()));
        }
        let sum = |columns: Range<usize>| {
            halves[columns.start / 16..columns.end / 16].iter().sum::<i32>()
        };
        for (correction, (zero, columns)) in self.corrections.iter_mut().zip(&OFFSETS) {
            *correction = -zero * sum(columns.clone());
        }
        self.codes = bytemuck::cast(codes);
        self.scale = top * (1.0 / 127.0);
        self.negated_sum = -sum(0..LANES) as f32;
    }
}

/// How a matrix wants its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Floats,
    Groups,
}

/// Activations, as `[slab][token]`.
pub struct Input {
    pub floats: Buffer<Lanes>,
    pub groups: Buffer<Group>,
}

impl Input {
    pub fn new(slabs: usize, tokens: usize) -> Option<Self> {
        Some(Self {
            floats: Buffer::new(&[slabs, tokens])?,
            groups: Buffer::new(&[slabs, tokens])?,
        })
    }

    /// Takes `norm(source)` in each of `forms`.
    pub fn set<S: Simd>(
        &mut self,
        (simd, pool): (S, &mut Pool),
        source: &[Lanes],
        tokens: usize,
        norm: Option<&Norm>,
        forms: &[Form],
    ) {
        let floats = forms.contains(&Form::Floats).then(|| Disjoint::new(&mut self.floats));
        let groups = forms.contains(&Form::Groups).then(|| Disjoint::new(&mut self.groups));
        pool.for_each(tokens.div_ceil(TASK_TOKENS), |_, task| {
            let mine = task * TASK_TOKENS..tokens.min((task + 1) * TASK_TOKENS);
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut factors = [1.0; TASK_TOKENS];
                    if let Some(norm) = norm {
                        for (factor, token) in factors.iter_mut().zip(mine.clone()) {
                            *factor = norm.factor(source[token..].iter().step_by(tokens));
                        }
                    }
                    for slab in 0..source.len() / tokens {
                        for (&factor, token) in factors.iter().zip(mine.clone()) {
                            let at = slab * tokens + token;
                            let mut values = source[at];
                            if let Some(norm) = norm {
                                norm.apply(factor, slab, &mut values);
                            }
                            if let Some(floats) = &floats {
                                // SAFETY: the token is this task's alone.
                                unsafe { floats.part(at..at + 1)[0] = values };
                            }
                            if let Some(groups) = &groups {
                                // SAFETY: as above.
                                unsafe { groups.part(at..at + 1)[0].set(&values) };
                            }
                        }
                    }
                },
            );
        });
    }
}
