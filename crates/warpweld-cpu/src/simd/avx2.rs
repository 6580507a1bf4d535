//! AVX2 with FMA and F16C: a vector is four of its 16 registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::hint;
use std::mem::MaybeUninit;

use bytemuck::{cast_ref, must_cast as cast};
use half::{bf16, f16};

use super::{Level, Simd, by_parts, for_quads};
use crate::lanes::LANES;

type Floats = [__m256; 4];
type Words = [__m256i; 4];

/// Proof that this machine has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Each lane's magnitude, or that of its sum with the other lane of its pair if that is larger.
    #[inline(always)]
    pub fn neighbour_bounds(self, mut values: Floats) -> Floats {
        for part in &mut values {
            // SAFETY: `self` proves that AVX2 is present.
            *part = unsafe {
                let sums = _mm256_add_ps(*part, _mm256_permute_ps::<0b10_11_00_01>(*part));
                let sign = _mm256_set1_ps(-0.0);
                // A NaN among the sums wins, as the second operand.
                _mm256_max_ps(_mm256_andnot_ps(sign, *part), _mm256_andnot_ps(sign, sums))
            };
        }
        values
    }

    /// Minus the sums of all of `codes`, of their first half and of their second. Each comes again in
    /// two parts, as [`dot_centred`](Self::dot_centred) takes it.
    #[inline(always)]
    pub fn negated_sums(self, codes: [i8; LANES]) -> ([i32; 3], [[i16; 2]; 3]) {
        // SAFETY: `self` proves that AVX2 is present.
        unsafe {
            let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), cast(codes));
            let (first, second) =
                (_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs));
            // The first half's sums are in the even words, and the second's in the odd ones.
            let twos =
                _mm_add_epi16(_mm_unpacklo_epi32(first, second), _mm_unpackhi_epi32(first, second));
            let halves = _mm_add_epi16(twos, _mm_shuffle_epi32::<0b01_00_11_10>(twos));
            let whole = _mm_add_epi16(halves, _mm_shuffle_epi32::<0b01>(halves));
            let sums = _mm_blend_epi32::<1>(_mm_slli_si128::<4>(halves), whole);
            let parts = _mm_sub_epi16(_mm_setzero_si128(), sums);
            let ([a, b, c, _], [d, e, f, _]): ([_; 4], [_; 4]) =
                (cast(_mm_madd_epi16(parts, _mm_set1_epi16(1))), cast(parts));
            ([a, b, c], [d, e, f])
        }
    }

    /// [`Simd::dot`] from nothing, of codes less their `zero`, which is half their range. The sum of
    /// each 16 bits must fit in them, but may wrap on its way there, so it is widened only once.
    ///
    /// `negated_sums` are those of the first two inputs of each quad, and of the last two.
    #[inline(always)]
    pub fn dot_centred<const TOKENS: usize>(
        self,
        codes: impl Fn(usize) -> Words,
        zero: i16,
        inputs: [&[[i8; 4]]; TOKENS],
        negated_sums: [[i16; 2]; TOKENS],
    ) -> [Words; TOKENS] {
        let mut sums = [self.splat_word(0); TOKENS];
        for (sums, negated) in sums.iter_mut().zip(negated_sums) {
            // SAFETY: `self` proves that AVX2 is present.
            *sums = [unsafe {
                _mm256_mullo_epi16(_mm256_set1_epi32(cast(negated)), _mm256_set1_epi16(zero))
            }; 4];
        }
        for_quads!(i in inputs => {
            self.add_products(&mut sums, false, &codes(i), inputs, i);
        });
        for sums in &mut sums {
            *sums = self.widen_sums(*sums);
        }
        sums
    }

    /// Adds each token's products with its quad `index` to its 16-bit sums, or `starts` them so.
    /// Each register of codes is loaded once for all the tokens, as loads would be the limit.
    #[inline(always)]
    fn add_products<const TOKENS: usize>(
        self,
        sums: &mut [Words; TOKENS],
        starts: bool,
        quads: &Words,
        inputs: [&[[i8; 4]]; TOKENS],
        index: usize,
    ) {
        for (part, &codes) in quads.iter().enumerate() {
            let mut terms = [codes; TOKENS];
            for (terms, inputs) in terms.iter_mut().zip(inputs) {
                // SAFETY: `self` proves that AVX2 is present.
                *terms =
                    unsafe { _mm256_maddubs_epi16(codes, _mm256_set1_epi32(cast(inputs[index]))) };
            }
            for (sums, terms) in sums.iter_mut().zip(terms) {
                // SAFETY: as above.
                sums[part] = if starts { terms } else { unsafe { add_16(sums[part], terms) } };
            }
        }
    }

    #[inline(always)]
    fn add_in_order(self, mut sums: Words, terms: Words) -> Words {
        for (sums, terms) in sums.iter_mut().zip(terms) {
            // SAFETY: `self` proves that AVX2 is present.
            *sums = unsafe { add_32(*sums, terms) };
        }
        sums
    }

    /// The total of each lane's two 16-bit sums.
    #[inline(always)]
    fn widen_sums(self, mut sums: Words) -> Words {
        for part in &mut sums {
            // SAFETY: `self` proves that AVX2 is present.
            *part = unsafe { _mm256_madd_epi16(*part, _mm256_set1_epi16(1)) };
        }
        sums
    }
}

/// Combines the lanes of `$words`, given an operation's intrinsics for 256 bits and for 128.
macro_rules! reduce {
    ($words:ident, $wide:ident, $narrow:ident) => {
        // SAFETY: the caller's `self` proves that AVX2 is present.
        unsafe {
            let eight = $wide($wide($words[0], $words[1]), $wide($words[2], $words[3]));
            let four = $narrow(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = $narrow(four, _mm_unpackhi_epi64(four, four));
            _mm_cvtsi128_si32($narrow(two, _mm_shuffle_epi32::<1>(two)))
        }
    };
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Words = Words;

    const NAME: &'static str = "AVX2";
    const FUSES: bool = true;
    const FLOAT_TILE_TOKENS: usize = 2;
    const INTEGER_TILE_TOKENS: usize = 2;
    const DOUBLES_WITH_PAIRS: bool = true;
    // On Zen 3 they disturb the core's own, and cost a quarter of the bandwidth.
    const PREFETCHES_EAGERLY: bool = false;

    fn with_narrow_sums(self) -> Option<Self> {
        Some(self)
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            align_stack();
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8, level: Level) {
        prefetch(address, level);
    }

    by_parts! {
        i in 0..4;
        fn splat(value: f32) -> Floats = _mm256_set1_ps(value);
        fn widen_f16(values: &[f16; LANES]) -> Floats = _mm256_cvtph_ps(quarter(cast_ref(values), i));
        fn widen_bf16(values: &[bf16; LANES]) -> Floats = _mm256_castsi256_ps(
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(quarter(cast_ref(values), i)))
        );
        fn to_floats(words: Words) -> Floats = _mm256_cvtepi32_ps(words[i]);
        fn mul(a: Floats, b: Floats) -> Floats = _mm256_mul_ps(a[i], b[i]);
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = _mm256_fmadd_ps(a[i], b[i], c[i]);
        fn splat_word(value: i32) -> Words = _mm256_set1_epi32(value);
        fn add_words(a: Words, b: Words) -> Words = _mm256_add_epi32(a[i], b[i]);
        fn and(a: Words, b: Words) -> Words = _mm256_and_si256(a[i], b[i]);
        fn or(a: Words, b: Words) -> Words = _mm256_or_si256(a[i], b[i]);
        fn xor(a: Words, b: Words) -> Words = _mm256_xor_si256(a[i], b[i]);
        fn shift_left(words: Words, bits: usize) -> Words =
            _mm256_sllv_epi32(words[i], _mm256_set1_epi32(bits as i32));
        fn shift_right(words: Words, bits: usize) -> Words =
            _mm256_srlv_epi32(words[i], _mm256_set1_epi32(bits as i32));
        fn look_up(table: &[u8; 16], indices: Words) -> Words =
            _mm256_shuffle_epi8(cast([*table; 2]), indices[i]);
        fn dot_pairs(sums: Words, codes: Words, input: [i16; 2]) -> Words =
            add_32(sums[i], _mm256_madd_epi16(codes[i], _mm256_set1_epi32(cast(input))));
    }

    #[inline(always)]
    fn total(self, words: Self::Words) -> i32 {
        reduce!(words, _mm256_add_epi32, _mm_add_epi32)
    }

    #[inline(always)]
    fn largest(self, words: Self::Words) -> i32 {
        reduce!(words, _mm256_max_epi32, _mm_max_epi32)
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: Words) -> [i8; LANES] {
        // SAFETY: `self` proves that AVX2 is present.
        cast(unsafe {
            // Packing works within each half of a register.
            let mixed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            _mm256_permutevar8x32_epi32(mixed, cast([0, 4, 1, 5, 2, 6, 3, 7]))
        })
    }

    /// Products are summed in 16 bits for as long as they cannot overflow, and only then widened.
    #[inline(always)]
    fn dot<const TOKENS: usize>(
        self,
        sums: &mut [Words; TOKENS],
        codes: impl Fn(usize) -> Words,
        code_bits: usize,
        inputs: [&[[i8; 4]]; TOKENS],
    ) {
        let run = (i16::MAX as usize / (2 * 127 * ((1 << code_bits) - 1))).max(1);
        let mut narrow = [self.splat_word(0); TOKENS];
        for_quads!(i in inputs => {
            self.add_products(&mut narrow, i.is_multiple_of(run), &codes(i), inputs, i);
            if (i + 1).is_multiple_of(run) || i + 1 == inputs[0].len() {
                for (sums, narrow) in sums.iter_mut().zip(narrow) {
                    let terms = self.widen_sums(narrow);
                    // Sums may start from zero, which only a plain addition folds away.
                    *sums = if i < run { self.add_words(*sums, terms) } else { self.add_in_order(*sums, terms) };
                }
            }
        });
    }
}

/// Defines additions that stay in the order written. The compiler would turn a chain of its own
/// into a tree, whose terms do not fit in the registers.
macro_rules! ordered_additions {
    ($($name:ident = $instruction:literal;)*) => {$(
        #[inline]
        #[target_feature(enable = "avx2")]
        fn $name(mut sums: __m256i, terms: __m256i) -> __m256i {
            // SAFETY: the instruction is enabled, and touches only these registers.
            unsafe {
                asm!(
                    concat!($instruction, " {0}, {0}, {1}"),
                    inout(ymm_reg) sums,
                    in(ymm_reg) terms,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    )*};
}

ordered_additions! {
    add_16 = "vpaddw";
    add_32 = "vpaddd";
}

/// Aligns the caller's frame to a cache line. Without this, spilt registers may straddle two.
#[inline(always)]
pub(super) fn align_stack() {
    hint::black_box(&MaybeUninit::<__m512>::uninit());
}

#[inline(always)]
pub(super) fn prefetch(address: *const u8, level: Level) {
    // SAFETY: every x86-64 machine has these instructions, and they never fault.
    unsafe {
        match level {
            Level::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Level::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
}

#[inline(always)]
fn quarter(values: &[[u16; 8]; 4], index: usize) -> __m128i {
    cast(values[index])
}
