//! Products with quantised weights, written once for every block format.
//!
//! A slab is unpacked once, into registers where they suffice, and all tokens pass it. For each token,
//! `sum += input scale · (scale · Σ code · input code − minimum · Σ input code)`, with the inner sums
//! in integers. One token is limited by memory, and many by the rate of dot products.

use std::ptr;

use bytemuck::must_cast as cast;
use warpweld_core::block::{Coded, Digits};

use super::dense::{self, Square};
use super::layout::{Codes, Format, Layout, QUADS, Spare, Word};
use super::repack::Repacker;
use super::slab::{Slab, Stored};
use super::strip::{Sizes, Strip};
use super::{Codec, prefetches, ternary};
use crate::input::{Forms, Group, Operand};
use crate::lanes::{LANES, Lanes};
use crate::simd::{Level, Simd};

/// How far ahead of a product its input is fetched. Many tokens' does not fit in the first cache.
const PREFETCH_GROUPS: usize = 16;

/// Adds a strip's product with each token's groups to that token's sums.
pub type Kernel = Box<dyn Fn(&Strip<&[u8]>, &[Group], &mut [Lanes]) + Send + Sync>;

/// Calls `meet`, which must be `#[inline(always)]`, with each slab, the groups that it multiplies,
/// and `sums`.
#[inline(always)]
pub fn for_slabs<'a, S: Simd>(
    format @ (simd, layout): (S, &'a Layout),
    strip: &Strip<&'a [u8]>,
    mut rest: &[Group],
    sums: &mut [Lanes],
    meet: impl Fn((Stored<'a, S>, &mut Spare<S>), &[Group], &mut [Lanes]),
) {
    let mut spare = [simd.splat_word(0); QUADS];
    for block in 0..strip.slabs / layout.slabs {
        for index in 0..layout.slabs {
            let slab = Stored::new(format, strip, block, index);
            if prefetches::<S>(sums.len()) {
                slab.prefetch();
            }
            let inputs;
            (inputs, rest) = rest.split_at(sums.len());
            meet((slab, &mut spare), inputs, sums);
        }
    }
}

/// Adds to one token's `sum` what its integer `dots` with a slab's groups come to.
#[inline(always)]
pub fn accumulate<S: Simd>(
    (simd, layout): (S, &Layout),
    slab: &impl Slab<S>,
    dots: [S::Words; 2],
    input: &Group,
    sum: &mut Lanes,
) {
    if S::PREFETCHES_EAGERLY {
        simd.prefetch(ptr::from_ref(input).wrapping_add(PREFETCH_GROUPS).cast(), Level::First);
    }
    let (scale, mut total) = (simd.splat(input.scale), cast(*sum));
    let (first, has_minimum) = (simd.to_floats(dots[0]), layout.has_minimum());
    let [first_scale, first_minimum] = slab.factors(0);
    if layout.slab_groups == 1 {
        // The dot product comes last, so as little as may be waits for it.
        if has_minimum {
            total = simd.mul_add(first_minimum, simd.splat(input.negated_total), total);
        }
        *sum = cast(simd.mul_add(first, simd.mul(first_scale, scale), total));
    } else {
        let [second_scale, second_minimum] = slab.factors(1);
        let mut product = simd.mul(first, first_scale);
        if has_minimum {
            let [_, first, second] = input.negated_sums;
            product = simd.mul_add(first_minimum, simd.to_floats(simd.splat_word(first)), product);
            product =
                simd.mul_add(second_minimum, simd.to_floats(simd.splat_word(second)), product);
        }
        product = simd.mul_add(simd.to_floats(dots[1]), second_scale, product);
        *sum = cast(simd.mul_add(product, scale, total));
    }
}

/// `Σ (code − zero) · input code` over one of a slab's `GROUPS` groups, for each token.
#[inline(always)]
fn dot<S: Simd, const TOKENS: usize, const GROUPS: usize>(
    (simd, layout): (S, &Layout),
    slab: &impl Slab<S>,
    group: usize,
    inputs: &[Group; TOKENS],
) -> [S::Words; TOKENS] {
    let Codes { bits, zero, .. } = layout.codes;
    let quads = group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS;
    let (mut dots, mut codes) = ([simd.splat_word(0); TOKENS], [&[][..]; TOKENS]);
    for (codes, input) in codes.iter_mut().zip(inputs) {
        *codes = &input.codes[quads.clone()];
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.with_narrow_sums()
        && zero == 1 << (bits - 1)
        && zero as usize * 127 * 2 * quads.len() <= i16::MAX as usize
    {
        let mut sums = [[0; 2]; TOKENS];
        for (sums, input) in sums.iter_mut().zip(inputs) {
            *sums = cast(input.starts[Group::part(group, GROUPS)]);
        }
        return bytemuck::cast(avx2.dot_centred(
            #[inline(always)]
            |index| bytemuck::cast(slab.quad(quads.start + index)),
            zero as i16,
            codes,
            sums,
        ));
    }
    for (token, input) in inputs.iter().enumerate() {
        if let Some(power) = zero.checked_ilog2() {
            let total = simd.splat_word(input.negated_sums[Group::part(group, GROUPS)]);
            dots[token] = simd.shift_left(total, power as usize);
        }
    }
    simd.dot(
        &mut dots,
        #[inline(always)]
        |index| slab.quad(quads.start + index),
        bits,
        codes,
    );
    dots
}

/// Multiplies as many tokens as make whole tiles, and returns the rest.
#[inline(always)]
fn tiles<'a, S: Simd, const TOKENS: usize>(
    format @ (_, layout): (S, &Layout),
    slab: &impl Slab<S>,
    (inputs, sums): (&'a [Group], &'a mut [Lanes]),
) -> (&'a [Group], &'a mut [Lanes]) {
    let (inputs, sums) = (inputs.as_chunks::<TOKENS>(), sums.as_chunks_mut::<TOKENS>());
    for (inputs, sums) in inputs.0.iter().zip(sums.0) {
        let dots = match layout.slab_groups {
            1 => [dot::<S, TOKENS, 1>(format, slab, 0, inputs); 2],
            _ => [
                dot::<S, TOKENS, 2>(format, slab, 0, inputs),
                dot::<S, TOKENS, 2>(format, slab, 1, inputs),
            ],
        };
        for (token, sum) in sums.iter_mut().enumerate() {
            accumulate(format, slab, [dots[0][token], dots[1][token]], &inputs[token], sum);
        }
    }
    (inputs.1, sums.1)
}

/// The body of a [`Kernel`].
#[inline(always)]
pub fn multiply<S: Simd>(
    (simd, format): (S, &impl Format),
    strip: &Strip<&[u8]>,
    groups: &[Group],
    sums: &mut [Lanes],
) {
    let layout = format.layout();
    for_slabs(
        (simd, layout),
        strip,
        groups,
        sums,
        #[inline(always)]
        |(slab, spare), inputs, sums| {
            let (slab, mut rest) = (&format.slab(slab, spare).unpack(layout), (inputs, sums));
            if const { S::INTEGER_TILE_TOKENS == 2 } {
                rest = tiles::<S, 2>((simd, layout), slab, rest);
            }
            tiles::<S, 1>((simd, layout), slab, rest);
        },
    );
}

/// The same for one token. Its sums stay in registers, and a slab is used as it is unpacked.
#[inline(always)]
pub fn multiply_one<S: Simd>(
    (simd, format): (S, &impl Format),
    strip: &Strip<&[u8]>,
    groups: &[Group],
    sums: &mut [Lanes],
) {
    let (layout, mut sum) = (format.layout(), [sums[0]]);
    for_slabs(
        (simd, layout),
        strip,
        groups,
        &mut sum,
        #[inline(always)]
        |(slab, spare), inputs, sums| {
            _ = tiles::<S, 1>((simd, layout), &format.slab(slab, spare), (inputs, sums))
        },
    );
    [sums[0]] = sum;
}

/// Weights in blocks.
pub struct Quantised<S, F> {
    simd: S,
    format: F,
    repacker: Repacker,
    /// The form of input, and what multiplies it. Without one, slabs are decoded to floats.
    kernel: Option<(Forms, Kernel)>,
    /// The file's type, if it is ternary, and so is rewritten before it is packed.
    pub ternary: Option<(&'static Coded, Digits)>,
}

impl<S: Simd, F: Format> Quantised<S, F> {
    pub fn new(simd: S, format: F, kernel: Option<(Forms, Kernel)>) -> Self {
        Self { simd, format, repacker: Repacker::new(&format), kernel, ternary: None }
    }
}

impl<S: Simd, F: Format> Codec for Quantised<S, F> {
    fn form(&self) -> Forms {
        self.kernel.as_ref().map_or(Forms::FLOATS, |(form, _)| *form)
    }

    fn sizes(&self, slabs: usize) -> Sizes {
        let layout = self.format.layout();
        Sizes::new::<Word>(slabs / layout.slabs * layout.head_bytes(), layout.slab_words, slabs)
    }

    fn pack(&self, rows: &[u8], _: usize, strip: Strip<&mut [u8]>) {
        let rewritten = self.ternary.map(|(coded, digits)| ternary::rewrite(coded, digits, rows));
        self.simd.vectorize(
            #[inline(always)]
            || self.repacker.pack(self.simd, rewritten.as_deref().unwrap_or(rows), strip),
        );
    }

    fn decode(&self, strip: &Strip<&[u8]>, slab: usize, square: &mut Square<f32>) {
        let (simd, layout) = (self.simd, self.format.layout());
        simd.vectorize(
            #[inline(always)]
            || {
                let (block, index) = (slab / layout.slabs, slab % layout.slabs);
                let stored = Stored::new((simd, layout), strip, block, index);
                let slab =
                    self.format.slab(stored, &mut [simd.splat_word(0); QUADS]).unpack(layout);
                for (index, columns) in square.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let [scale, minimum] = slab.factors(index * layout.slab_groups / QUADS);
                    let offset = simd.mul(minimum, simd.splat(-1.0));
                    for (byte, column) in columns.iter_mut().enumerate() {
                        let stored = simd.and(
                            simd.shift_right(slab.quad(index), 8 * byte),
                            simd.splat_word(0xff),
                        );
                        let code = simd
                            .to_floats(simd.add_words(stored, simd.splat_word(-layout.codes.zero)));
                        *column = cast(simd.mul_add(code, scale, offset));
                    }
                }
            },
        );
    }

    fn multiply(&self, strip: &Strip<&[u8]>, input: Operand, sums: &mut [Lanes]) {
        if let Some((_, kernel)) = &self.kernel {
            return kernel(strip, input.groups, sums);
        }
        let mut square = [[0.0; LANES]; LANES];
        for (slab, inputs) in (0..strip.slabs).zip(input.floats.chunks_exact(sums.len())) {
            self.decode(strip, slab, &mut square);
            dense::multiply(self.simd, ([&square], false), inputs, sums);
        }
    }
}
