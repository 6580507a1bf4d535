//! Plain arrays, which the compiler vectorises for the target's baseline.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Level, Simd, by_parts};
use crate::lanes::{self, LANES, Lanes};

/// What every machine has.
#[derive(Clone, Copy, Debug)]
pub struct Portable;

impl Simd for Portable {
    type Floats = Lanes;
    type Words = [i32; LANES];

    const NAME: &'static str = "portable";
    const FUSES: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));
    const FLOAT_TILE_TOKENS: usize = 1;
    const INTEGER_TILE_TOKENS: usize = 1;
    const SPECIALISES: bool = false;

    #[inline(never)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8, _: Level) {}

    #[inline(always)]
    fn widen_f16(self, values: &[f16; LANES]) -> Lanes {
        let mut floats = [0.0; LANES];
        values.convert_to_f32_slice(&mut floats);
        floats
    }

    by_parts! {
        i in 0..LANES;
        fn splat(value: f32) -> Floats = value;
        fn widen_bf16(values: &[bf16; LANES]) -> Floats =
            f32::from_bits(u32::from(values[i].to_bits()) << 16);
        fn to_floats(words: Self::Words) -> Floats = words[i] as f32;
        fn mul(a: Lanes, b: Lanes) -> Floats = a[i] * b[i];
        fn mul_add(a: Lanes, b: Lanes, c: Lanes) -> Floats = lanes::mul_add::<Self>(a[i], b[i], c[i]);
        fn splat_word(value: i32) -> Words = value;
        fn add_words(a: Self::Words, b: Self::Words) -> Words = a[i].wrapping_add(b[i]);
        fn and(a: Self::Words, b: Self::Words) -> Words = a[i] & b[i];
        fn or(a: Self::Words, b: Self::Words) -> Words = a[i] | b[i];
        fn xor(a: Self::Words, b: Self::Words) -> Words = a[i] ^ b[i];
        fn shift_left(words: Self::Words, bits: usize) -> Words = words[i] << bits;
        fn shift_right(words: Self::Words, bits: usize) -> Words = (words[i] as u32 >> bits) as i32;
        fn look_up(table: &[u8; 16], indices: Self::Words) -> Words =
            i32::from_le_bytes(indices[i].to_le_bytes().map(|index| table[usize::from(index % 16)]));
    }

    #[inline(always)]
    fn total(self, words: Self::Words) -> i32 {
        words.into_iter().fold(0, i32::wrapping_add)
    }

    #[inline(always)]
    fn largest(self, words: Self::Words) -> i32 {
        words.into_iter().fold(i32::MIN, i32::max)
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(
        self,
        sums: &mut [Self::Words; TOKENS],
        codes: impl Fn(usize) -> Self::Words,
        _: usize,
        inputs: [&[[i8; 4]]; TOKENS],
    ) {
        for (sums, inputs) in sums.iter_mut().zip(inputs) {
            for (i, inputs) in inputs.iter().enumerate() {
                for (sum, code) in sums.iter_mut().zip(codes(i)) {
                    for (byte, &input) in inputs.iter().enumerate() {
                        let product = (code >> (8 * byte) & 0xff).wrapping_mul(input.into());
                        *sum = sum.wrapping_add(product);
                    }
                }
            }
        }
    }
}
