//! Products of small codes that trade multiplications for additions, by Winograd's identity:
//!
//! ```text
//! w₀·x₀ + w₁·x₁ = (w₀ + x₁)·(w₁ + x₀) − w₀·w₁ − x₀·x₁
//! ```
//!
//! `w₀·w₁` is worked out once for all tokens, and `x₀·x₁` once for all rows. AMD's cores can add in
//! four pipes but multiply in only two, and have all four busy when six of a slab's eight quads
//! are paired in this way. The integers that come out are those of the plain product.
//!
//! The sums must fit in bytes, so the input's codes leave room above them for a weight's. That costs
//! little, because a slab's largest value is given the negative side, which stays whole.

use bytemuck::must_cast as cast;

use super::layout::{Format, Layout, QUADS};
use super::quantised::{accumulate, for_slabs};
use super::slab::Slab;
use super::strip::Strip;
use crate::input::{Group, PAIRED_QUADS};
use crate::lanes::Lanes;
use crate::simd::{Avx512, Simd};

/// The fewest tokens that repay the work on the weights.
pub const FEWEST_TOKENS: usize = 4;

const HALF: usize = QUADS / 2;

/// Whether a format's codes are small enough.
pub const fn suits(layout: &Layout) -> bool {
    layout.codes.bits <= 5 && layout.slab_groups == 1 && layout.codes.zero % 8 == 0
}

/// The body of a kernel, for a format that [`suits`].
#[inline(always)]
pub fn multiply(
    (simd, format): (Avx512, &impl Format),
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
            let slab = &format.slab(slab, spare).unpack(layout);
            let (mut quads, mut own) = (slab.quads, simd.splat_word(0));
            for (index, quad) in quads.iter_mut().enumerate() {
                if !(HALF..HALF + PAIRED_QUADS).contains(&index) {
                    *quad = simd.or(*quad, simd.splat_word(cast([128u8; 4])));
                }
            }
            for first in 0..PAIRED_QUADS {
                own = simd.dot_quads(own, quads[first], quads[HALF + first]);
            }
            for (input, sum) in inputs.iter().zip(sums) {
                let term = simd.splat_word(input.starts[layout.codes.zero as usize / 8]);
                let mut dots = simd.subtract_words(term, own);
                for first in 0..HALF {
                    let x0 = simd.splat_word(cast(input.codes[first]));
                    let x1 = simd.splat_word(cast(input.codes[HALF + first]));
                    let (w0, w1) = (quads[first], quads[HALF + first]);
                    dots = if first < PAIRED_QUADS {
                        simd.dot_quads(dots, simd.add_bytes(w0, x1), simd.add_bytes(w1, x0))
                    } else {
                        simd.dot_quads(simd.dot_quads(dots, w0, x0), w1, x1)
                    };
                }
                accumulate((simd, layout), slab, [dots; 2], input, sum);
            }
        },
    );
}
