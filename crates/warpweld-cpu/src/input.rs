//! The input of a product: activations, normalised if need be, in the forms that its weights take.

use bytemuck::{Pod, Zeroable, must_cast as cast};

use crate::lanes::{LANES, Lanes, add_scaled, multiples, step, whole_dot};
use crate::memory::{Buffer, Disjoint};
use crate::norm::{Moments, Norm};
use crate::pool::Pool;
use crate::simd::Simd;

const TASK_TOKENS: usize = 8;
const HALF: usize = LANES / 2;

/// One token's values in one slab, rounded to int8, with the sums that products would each need.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Group {
    /// From −127 to 127, in the fours that one lane of a dot product takes.
    pub codes: [[i8; 4]; LANES / 4],
    /// What the codes are multiplied by. It is not finite if a value was not.
    pub scale: f32,
    /// Minus the sum of the codes in each [`part`](Self::part), for the weights' zero to multiply.
    pub negated_sums: [i32; 3],
    /// Minus the sum of the rounded values, for the weights' minimum.
    pub negated_total: f32,
    /// What x86's integer sums start from. With AVX2: for each part, the two halves of its negated
    /// sum. With Winograd's identity: one term each for weights whose zero is 0, 8 and 16.
    pub starts: [i32; 3],
}

impl Group {
    /// Which sum is that of the whole slab, or of one of its halves.
    #[inline(always)]
    pub const fn part(index: usize, parts: usize) -> usize {
        parts - 1 + index
    }

    /// Rounds `values` to multiples of the scale, which must be set.
    #[inline(always)]
    fn set<S: Simd>(&mut self, simd: S, values: &Lanes) {
        let (codes, scale) = (multiples(simd, values, self.scale), self.scale);
        let (floats, codes) = (simd.to_floats(codes), cast(simd.narrow(codes)));
        let with_sums = |negated_sums: [i32; 3], starts| {
            let negated_total = negated_sums[0] as f32 * scale;
            Self { codes, scale, negated_sums, negated_total, starts }
        };
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = simd.with_narrow_sums() {
            let (whole, halves) = avx2.negated_sums(cast(codes));
            *self = with_sums(whole, cast(halves));
            return;
        }
        let negated_sums = negated_sums(simd, floats);
        *self = with_sums(negated_sums, [0; 3]);
        #[cfg(target_arch = "x86_64")]
        if simd.with_spare_adders().is_some() {
            let [first_half, _]: [[f32; HALF]; 2] = cast(floats);
            let factors = simd.mul_add(
                cast([first_half; 2]),
                cast(const { second_of_pair(1.0, 0.0) }),
                cast(const { second_of_pair(0.0, 128.0) }),
            );
            let term = whole_dot(simd, floats, factors);
            self.starts =
                [0, 8, 16].map(|zero| negated_sums[0].wrapping_mul(zero).wrapping_sub(term));
        }
    }
}

/// Minus the sum of each [`part`](Group::part) of `codes`.
#[inline(always)]
fn negated_sums<S: Simd>(simd: S, codes: S::Floats) -> [i32; 3] {
    // The sum of a half has 12 bits, so one product gives both.
    let places = cast([[-1f32; HALF], [-4096.0; HALF]]);
    let sums = whole_dot(simd, codes, places);
    let first = sums << 20 >> 20;
    let second = sums.wrapping_sub(first) >> 12;
    [first + second, first, second]
}

/// How many quads of each half of a slab a product by Winograd's identity pairs with the other
/// half's. It adds 128 to every quad of weights but the second of a pair.
#[cfg(target_arch = "x86_64")]
pub const PAIRED_QUADS: usize = 3;

/// One value for the lanes of the second quads of those pairs, and another for the rest.
#[cfg(target_arch = "x86_64")]
const fn second_of_pair(inside: f32, outside: f32) -> Lanes {
    let (mut lanes, mut lane) = ([outside; LANES], HALF);
    while lane < HALF + 4 * PAIRED_QUADS {
        lanes[lane] = inside;
        lane += 1;
    }
    lanes
}

/// One token's values in one slab, rounded to 16-bit integers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pairs {
    /// In the twos that one lane of a dot product takes.
    pub codes: [[i16; 2]; LANES / 2],
    /// What the codes are multiplied by. It is not finite if a value was not.
    pub scale: f32,
}

impl Pairs {
    pub const LARGEST: i16 = (1 << 12) - 1;

    #[inline(always)]
    fn set<S: Simd>(&mut self, simd: S, values: &Lanes) {
        self.scale = step(simd, values, Self::LARGEST.into());
        let codes: [i32; LANES] = cast(multiples(simd, values, self.scale));
        for (narrow, code) in self.codes.as_flattened_mut().iter_mut().zip(codes) {
            *narrow = code as i16;
        }
    }
}

/// The forms in which some matrices want their input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forms {
    floats: bool,
    pairs: bool,
    /// If groups are wanted: how much must fit in a byte on top of any of their codes.
    headroom: Option<u8>,
    /// Whether the sum of each two neighbouring codes must stay within ±128, so that their products
    /// with whole bytes add up in 16 bits. That makes a slab's step about a fifth larger.
    summable: bool,
    /// Whether the groups are to hold what the usual ones lose to rounding.
    remainder: bool,
}

impl Forms {
    const NONE: Self =
        Self { floats: false, pairs: false, headroom: None, summable: false, remainder: false };
    pub const FLOATS: Self = Self { floats: true, ..Self::NONE };
    pub const PAIRS: Self = Self { pairs: true, ..Self::NONE };
    #[cfg(target_arch = "x86_64")]
    pub const SUMMABLE_GROUPS: Self = Self { summable: true, ..Self::groups(0) };

    pub const fn groups(headroom: u8) -> Self {
        Self { headroom: Some(headroom), ..Self::NONE }
    }

    /// The form of what these groups lose, if they are groups.
    pub fn remainder(self) -> Option<Self> {
        self.headroom.map(|_| Self { remainder: true, ..self })
    }

    /// The least scale for a group of these `values`.
    #[inline(always)]
    fn scale<S: Simd>(self, simd: S, values: Lanes) -> f32 {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = simd.with_narrow_sums()
            && self.summable
        {
            return step(simd, &cast(avx2.neighbour_bounds(cast(values))), 127.0);
        }
        match self.headroom {
            #[cfg(target_arch = "x86_64")]
            Some(headroom @ 1..) if simd.with_spare_adders().is_some() => {
                crate::lanes::lopsided_step(simd, &values, [127.0, 127.0 - f32::from(headroom)])
            }
            _ => step(simd, &values, 127.0),
        }
    }
}

impl FromIterator<Self> for Forms {
    fn from_iter<I: IntoIterator<Item = Self>>(forms: I) -> Self {
        forms.into_iter().fold(Self::NONE, |a, b| Self {
            floats: a.floats || b.floats,
            pairs: a.pairs || b.pairs,
            headroom: a.headroom.max(b.headroom),
            summable: a.summable || b.summable,
            remainder: a.remainder || b.remainder,
        })
    }
}

/// Room for activations in every form. Only the forms that are used take memory.
pub struct Input {
    floats: Buffer<Lanes>,
    pairs: Buffer<Pairs>,
    groups: Buffer<Group>,
}

/// Activations, as `[slab][token]`, and whatever follows them.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub floats: &'a [Lanes],
    pub pairs: &'a [Pairs],
    pub groups: &'a [Group],
}

/// Lets tasks fill an [`Input`] at once.
pub struct Writer<'a> {
    forms: Forms,
    floats: Disjoint<'a, Lanes>,
    pairs: Disjoint<'a, Pairs>,
    groups: Disjoint<'a, Group>,
}

impl Writer<'_> {
    /// Stores `values` from index `start` on.
    ///
    /// # Safety
    /// No other task may store at these indices.
    #[inline(never)]
    pub unsafe fn store<S: Simd>(&self, simd: S, start: usize, values: &[Lanes]) {
        let range = || start..start + values.len();
        // SAFETY: the caller has these indices to itself.
        let (floats, pairs, groups) = unsafe {
            (self.floats.part(range()), self.pairs.part(range()), self.groups.part(range()))
        };
        let forms = self.forms;
        if forms.floats {
            floats.copy_from_slice(values);
        }
        simd.vectorize(
            #[inline(always)]
            move || {
                if forms.pairs {
                    for (pairs, values) in pairs.iter_mut().zip(values) {
                        pairs.set(simd, values);
                    }
                }
                if forms.headroom.is_some() {
                    // Two short loops overlap their tokens better than one long one.
                    for (group, values) in groups.iter_mut().zip(values) {
                        group.scale = forms.scale(simd, *values);
                    }
                    for (group, &(mut values)) in groups.iter_mut().zip(values) {
                        if forms.remainder {
                            let codes = simd.to_floats(multiples(simd, &values, group.scale));
                            add_scaled(simd, &mut values, -group.scale, &cast(codes));
                            group.scale = forms.scale(simd, values);
                        }
                        group.set(simd, &values);
                    }
                }
            },
        );
    }
}

impl Input {
    pub fn new(slabs: usize, tokens: usize) -> Option<Self> {
        let size = [slabs, tokens];
        Some(Self {
            floats: Buffer::new(&size)?,
            pairs: Buffer::new(&size)?.with_huge_pages(),
            groups: Buffer::new(&size)?.with_huge_pages(),
        })
    }

    /// The activations that were stored from index `start` on.
    pub fn operand(&self, start: usize) -> Operand<'_> {
        Operand {
            floats: &self.floats[start..],
            pairs: &self.pairs[start..],
            groups: &self.groups[start..],
        }
    }

    pub fn writer(&mut self, forms: Forms) -> Writer<'_> {
        Writer {
            forms,
            floats: Disjoint::new(&mut self.floats),
            pairs: Disjoint::new(&mut self.pairs),
            groups: Disjoint::new(&mut self.groups),
        }
    }

    /// Takes `norm(source)` in each of `forms`.
    pub fn set<S: Simd>(
        &mut self,
        (simd, pool): (S, &mut Pool),
        source: &[Lanes],
        tokens: usize,
        norm: Option<&Norm>,
        forms: Forms,
    ) -> Operand<'_> {
        let writer = self.writer(forms);
        pool.for_each(tokens.div_ceil(TASK_TOKENS), |scratch, task| {
            let mine = task * TASK_TOKENS..tokens.min((task + 1) * TASK_TOKENS);
            // With all the tokens, it has all the slabs in one run, and their roundings overlap.
            let (slabs, width) = (source.len() / tokens, mine.len());
            let run_slabs = if width == tokens { slabs } else { 1 };
            let [normed] = scratch.take([run_slabs * width]);
            simd.vectorize(
                #[inline(always)]
                || {
                    let mut moments = [Moments::default(); TASK_TOKENS];
                    if let Some(norm) = norm {
                        for (moments, token) in moments.iter_mut().zip(mine.clone()) {
                            *moments = norm.moments(simd, source[token..].iter().step_by(tokens));
                        }
                    }
                    for first in (0..slabs).step_by(run_slabs) {
                        let start = first * tokens + mine.start;
                        let mut values = &source[start..][..normed.len()];
                        if let Some(norm) = norm {
                            let slabs = normed.chunks_mut(width).zip(values.chunks(width));
                            for (slab, (normed, values)) in (first..).zip(slabs) {
                                for (token, normed) in normed.iter_mut().enumerate() {
                                    *normed =
                                        norm.apply(simd, moments[token], slab, &values[token]);
                                }
                            }
                            values = normed;
                        }
                        // SAFETY: the tokens are this task's alone.
                        unsafe { writer.store(simd, start, values) };
                    }
                },
            );
        });
        self.operand(0)
    }
}
