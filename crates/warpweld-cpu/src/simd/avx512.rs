//! AVX-512 with VNNI: a vector is two of its 32 registers.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast_ref, must_cast as cast};
use half::{bf16, f16};

use super::{Level, Simd, avx2, by_parts, for_quads};
use crate::lanes::LANES;

type Floats = [__m512; 2];
type Words = [__m512i; 2];

/// Proof that this machine has AVX-512 with VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512 {
    /// Whether some vector pipes add but cannot multiply, as on AMD's cores.
    spare_adders: bool,
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        let maker = __cpuid(0);
        let spare_adders =
            [maker.ebx, maker.edx, maker.ecx] == cast::<_, [u32; 3]>(*b"AuthenticAMD");
        present.then_some(Self { spare_adders })
    }

    /// The same instructions, used as another maker's cores would use them.
    pub fn with_other_pipes(self) -> Self {
        Self { spare_adders: !self.spare_adders }
    }

    /// Adds to each lane of `sums` the dot product of its unsigned `codes` and signed `inputs`.
    #[inline(always)]
    pub fn dot_quads(self, sums: Words, codes: Words, inputs: Words) -> Words {
        // SAFETY: `self` proves that VNNI is present.
        unsafe {
            [
                _mm512_dpbusd_epi32(sums[0], codes[0], inputs[0]),
                _mm512_dpbusd_epi32(sums[1], codes[1], inputs[1]),
            ]
        }
    }

    #[inline(always)]
    pub fn add_bytes(self, a: Words, b: Words) -> Words {
        // SAFETY: `self` proves that AVX-512 is present.
        unsafe { [_mm512_add_epi8(a[0], b[0]), _mm512_add_epi8(a[1], b[1])] }
    }

    #[inline(always)]
    pub fn subtract_words(self, a: Words, b: Words) -> Words {
        // SAFETY: as above.
        unsafe { [_mm512_sub_epi32(a[0], b[0]), _mm512_sub_epi32(a[1], b[1])] }
    }
}

impl Simd for Avx512 {
    type Floats = Floats;
    type Words = Words;

    const NAME: &'static str = "AVX-512 VNNI";
    const FUSES: bool = true;
    const FLOAT_TILE_TOKENS: usize = 8;
    const INTEGER_TILE_TOKENS: usize = 2;
    const DOUBLES_WITH_PAIRS: bool = true;

    fn with_spare_adders(self) -> Option<Self> {
        self.spare_adders.then_some(self)
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            avx2::align_stack();
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8, level: Level) {
        avx2::prefetch(address, level);
    }

    by_parts! {
        i in 0..2;
        fn splat(value: f32) -> Floats = _mm512_set1_ps(value);
        fn widen_f16(values: &[f16; LANES]) -> Floats = _mm512_cvtph_ps(half(cast_ref(values), i));
        fn widen_bf16(values: &[bf16; LANES]) -> Floats = _mm512_castsi512_ps(
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(half(cast_ref(values), i)))
        );
        fn to_floats(words: Words) -> Floats = _mm512_cvtepi32_ps(words[i]);
        fn mul(a: Floats, b: Floats) -> Floats = _mm512_mul_ps(a[i], b[i]);
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = _mm512_fmadd_ps(a[i], b[i], c[i]);
        fn splat_word(value: i32) -> Words = _mm512_set1_epi32(value);
        fn add_words(a: Words, b: Words) -> Words = _mm512_add_epi32(a[i], b[i]);
        fn and(a: Words, b: Words) -> Words = _mm512_and_si512(a[i], b[i]);
        fn or(a: Words, b: Words) -> Words = _mm512_or_si512(a[i], b[i]);
        fn xor(a: Words, b: Words) -> Words = _mm512_xor_si512(a[i], b[i]);
        fn shift_left(words: Words, bits: usize) -> Words =
            _mm512_sllv_epi32(words[i], _mm512_set1_epi32(bits as i32));
        fn shift_right(words: Words, bits: usize) -> Words =
            _mm512_srlv_epi32(words[i], _mm512_set1_epi32(bits as i32));
        fn look_up(table: &[u8; 16], indices: Words) -> Words =
            _mm512_shuffle_epi8(cast([*table; 4]), indices[i]);
        fn dot_pairs(sums: Words, codes: Words, input: [i16; 2]) -> Words =
            dot_pairs(sums[i], codes[i], _mm512_set1_epi32(cast(input)));
    }

    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: &Words) -> Words {
        let mut words = *indices;
        for part in &mut words {
            // SAFETY: `self` proves that AVX-512 is present, and the indices are in the table.
            *part = unsafe { _mm512_i32gather_epi32::<4>(*part, table.as_ptr().cast()) };
        }
        words
    }

    #[inline(always)]
    fn total(self, words: Self::Words) -> i32 {
        // SAFETY: `self` proves that AVX-512 is present.
        unsafe { _mm512_reduce_add_epi32(_mm512_add_epi32(words[0], words[1])) }
    }

    #[inline(always)]
    fn largest(self, words: Self::Words) -> i32 {
        // SAFETY: as above.
        unsafe { _mm512_reduce_max_epi32(_mm512_max_epi32(words[0], words[1])) }
    }

    #[inline(always)]
    fn narrow(self, words: Words) -> [i8; LANES] {
        // SAFETY: as above.
        cast(unsafe { [_mm512_cvtepi32_epi8(words[0]), _mm512_cvtepi32_epi8(words[1])] })
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(
        self,
        sums: &mut [Words; TOKENS],
        codes: impl Fn(usize) -> Words,
        _: usize,
        inputs: [&[[i8; 4]]; TOKENS],
    ) {
        for_quads!(i in inputs => {
            let codes = codes(i);
            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                *sums = self.dot_quads(*sums, codes, self.splat_word(cast(inputs[i])));
            }
        });
    }
}

/// `_mm512_dpwssd_epi32`, which the compiler would split into a multiplication and an addition.
#[inline]
#[target_feature(enable = "avx512bw,avx512vnni")]
fn dot_pairs(mut sums: __m512i, codes: __m512i, inputs: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) codes,
            in(zmm_reg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn half(values: &[[u16; 16]; 2], index: usize) -> __m256i {
    cast(values[index])
}
