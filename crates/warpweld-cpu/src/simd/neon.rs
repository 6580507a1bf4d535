//! NEON with dot products: a vector is eight of its 32 registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::{cast_ref, must_cast as cast};
use half::{bf16, f16};

use super::{Level, Simd, by_parts, for_quads};
use crate::lanes::LANES;

type Floats = [float32x4_t; 8];
type Words = [int32x4_t; 8];

/// Proof that this machine has NEON with dot products.
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

impl Simd for Neon {
    type Floats = Floats;
    type Words = Words;

    const NAME: &'static str = "NEON";
    const FUSES: bool = true;
    const FLOAT_TILE_TOKENS: usize = 2;
    const INTEGER_TILE_TOKENS: usize = 2;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found this feature.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8, level: Level) {
        // SAFETY: a prefetch never faults.
        unsafe {
            match level {
                Level::First => asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly)),
                Level::Second => asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly)),
            }
        }
    }

    by_parts! {
        i in 0..8;
        fn splat(value: f32) -> Floats = vdupq_n_f32(value);
        fn widen_f16(values: &[f16; LANES]) -> Floats =
            vcvt_f32_f16(vreinterpret_f16_u16(eighth(cast_ref(values), i)));
        fn widen_bf16(values: &[bf16; LANES]) -> Floats =
            vreinterpretq_f32_u32(vshll_n_u16::<16>(eighth(cast_ref(values), i)));
        fn to_floats(words: Words) -> Floats = vcvtq_f32_s32(words[i]);
        fn mul(a: Floats, b: Floats) -> Floats = vmulq_f32(a[i], b[i]);
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = vfmaq_f32(c[i], a[i], b[i]);
        fn splat_word(value: i32) -> Words = vdupq_n_s32(value);
        fn add_words(a: Words, b: Words) -> Words = vaddq_s32(a[i], b[i]);
        fn and(a: Words, b: Words) -> Words = vandq_s32(a[i], b[i]);
        fn or(a: Words, b: Words) -> Words = vorrq_s32(a[i], b[i]);
        fn xor(a: Words, b: Words) -> Words = veorq_s32(a[i], b[i]);
        fn shift_left(words: Words, bits: usize) -> Words =
            vshlq_s32(words[i], vdupq_n_s32(bits as i32));
        fn shift_right(words: Words, bits: usize) -> Words =
            cast(vshlq_u32(cast(words[i]), vdupq_n_s32(-(bits as i32))));
        fn look_up(table: &[u8; 16], indices: Words) -> Words =
            cast(vqtbl1q_u8(cast(*table), cast(indices[i])));
    }

    #[inline(always)]
    fn total(self, words: Self::Words) -> i32 {
        // SAFETY: every such machine has NEON.
        unsafe { vaddvq_s32(words.into_iter().fold(vdupq_n_s32(0), |a, b| vaddq_s32(a, b))) }
    }

    #[inline(always)]
    fn largest(self, words: Self::Words) -> i32 {
        // SAFETY: as above.
        unsafe { vmaxvq_s32(words.into_iter().fold(words[0], |a, b| vmaxq_s32(a, b))) }
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(
        self,
        sums: &mut [Words; TOKENS],
        codes: impl Fn(usize) -> Words,
        code_bits: usize,
        inputs: [&[[i8; 4]]; TOKENS],
    ) {
        // The instruction takes signed bytes, so whole ones lose 128, which is made up for below.
        let sign_bits = self.splat_word(cast([if code_bits == 8 { 0x80u8 } else { 0 }; 4]))[0];
        for_quads!(i in inputs => {
            for (part, codes) in codes(i).into_iter().enumerate() {
                for (sums, inputs) in sums.iter_mut().zip(inputs) {
                    let input = self.splat_word(cast(inputs[i]))[0];
                    // SAFETY: `self` proves that dot products are present.
                    sums[part] = unsafe { dot(sums[part], veorq_s32(codes, sign_bits), input) };
                }
            }
        });
        if code_bits == 8 {
            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                let total: i32 = inputs.as_flattened().iter().map(|&input| i32::from(input)).sum();
                *sums = self.add_words(*sums, self.splat_word(128 * total));
            }
        }
    }
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot(mut sums: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) codes,
            in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn eighth(values: &[[u16; 4]; 8], index: usize) -> uint16x4_t {
    cast(values[index])
}
