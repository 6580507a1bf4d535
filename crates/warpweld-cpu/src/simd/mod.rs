//! The vector operations that products are written over, once for each instruction set.
//!
//! A vector has [`LANES`] lanes everywhere, in as many registers as that takes, so layouts and
//! kernels are the same on every machine. Only the number of tokens in a tile differs.
//!
//! Code gets an instruction set's features by being inlined into [`Simd::vectorize`]. So whatever
//! a kernel calls is `#[inline(always)]`, and vectors stay out of closures that might not be.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::env;

use bytemuck::{Pod, cast_ref, must_cast as cast};
use half::{bf16, f16};
use warpweld_core::{Result, ensure};

#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2, avx512::Avx512};
use crate::lanes::LANES;

/// The environment variable that picks an instruction set.
const VARIABLE: &str = "WARPWELD_CPU";

/// The cache that a prefetch fills.
#[derive(Clone, Copy)]
pub enum Level {
    /// For one line at a time.
    First,
    /// For a burst of lines, which would take all the first level's places for lines in flight.
    Second,
}

/// An instruction set. A value of the type is proof that this machine has it.
pub trait Simd: Copy + Send + Sync + 'static {
    /// One f32 a lane.
    type Floats: Pod;
    /// 32 bits a lane.
    type Words: Pod;

    /// The name that users know.
    const NAME: &'static str;
    /// Whether a fused multiply-add is one instruction.
    const FUSES: bool;
    /// The most tokens whose sums stay in registers during a product of floats.
    const FLOAT_TILE_TOKENS: usize;
    /// The same for a product of bytes, which keeps its weights in registers too: one or two.
    const INTEGER_TILE_TOKENS: usize;
    /// Whether [`dot_pairs`](Self::dot_pairs) gets through products faster than floats do.
    const DOUBLES_WITH_PAIRS: bool = false;
    /// Whether prefetches help even with a product's input, and with the weights for one token.
    const PREFETCHES_EAGERLY: bool = true;
    /// Whether each block format is worth a kernel of its own.
    const SPECIALISES: bool = true;

    /// This instruction set again, if on this machine it adds faster than it multiplies.
    #[cfg(target_arch = "x86_64")]
    fn with_spare_adders(self) -> Option<Avx512> {
        None
    }

    /// This instruction set again, if its products of bytes are first summed in 16 bits.
    #[cfg(target_arch = "x86_64")]
    fn with_narrow_sums(self) -> Option<Avx2> {
        None
    }

    /// Runs `kernel`, which must be `#[inline(always)]`, with this instruction set enabled.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Starts to fetch the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8, level: Level);

    fn splat(self, value: f32) -> Self::Floats;
    fn widen_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn widen_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    /// Converts signed integers.
    fn to_floats(self, words: Self::Words) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a · b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn splat_word(self, value: i32) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: usize) -> Self::Words;
    /// Shifts zeros in.
    fn shift_right(self, words: Self::Words, bits: usize) -> Self::Words;
    /// The sum of the lanes, which may wrap.
    fn total(self, words: Self::Words) -> i32;
    /// The largest lane, as a signed integer.
    fn largest(self, words: Self::Words) -> i32;
    /// The lanes as bytes. What becomes of one that does not fit is not specified.
    #[inline(always)]
    fn narrow(self, words: Self::Words) -> [i8; LANES] {
        cast::<_, [i32; LANES]>(words).map(|word| word as i8)
    }
    /// Those entries of `table`. On AVX2, a load for each lane is faster than the instruction for it.
    ///
    /// # Safety
    /// Each index must be in the table.
    #[inline(always)]
    unsafe fn gather(self, table: &[u32], indices: &Self::Words) -> Self::Words {
        let mut words = [0; LANES];
        for (word, &index) in words.iter_mut().zip(cast_ref::<_, [u32; LANES]>(indices)) {
            // SAFETY: the caller has seen to it.
            *word = unsafe { *table.get_unchecked(index as usize) };
        }
        cast(words)
    }
    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: &[u8; 16], indices: Self::Words) -> Self::Words;

    /// Adds to each lane of `sums[t]`, for each `i`, the dot product of that lane's four unsigned
    /// bytes in `codes(i)` with `inputs[t][i]`. Codes have `code_bits` bits; no input is −128.
    /// If sums are narrow and codes are whole bytes, no two neighbouring inputs add up past ±128.
    fn dot<const TOKENS: usize>(
        self,
        sums: &mut [Self::Words; TOKENS],
        codes: impl Fn(usize) -> Self::Words,
        code_bits: usize,
        inputs: [&[[i8; 4]]; TOKENS],
    );

    /// Adds to each lane of `sums` the dot product of that lane's two 16-bit `codes` with `input`.
    #[inline(always)]
    fn dot_pairs(self, sums: Self::Words, codes: Self::Words, input: [i16; 2]) -> Self::Words {
        let dot = |[a, b]: [i16; 2]| {
            i32::from(a) * i32::from(input[0]) + i32::from(b) * i32::from(input[1])
        };
        self.add_words(sums, cast(cast::<_, [_; LANES]>(codes).map(dot)))
    }
}

/// The choice between the implementations of [`Simd`].
#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

impl InstructionSet {
    /// Those that this machine has, fastest first. There is always one.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(|simd| Self::Avx512(simd.with_other_pipes())),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable(portable::Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    /// Those that are available, or just the ones that `WARPWELD_CPU` names. There is always one.
    pub fn allowed() -> Result<Vec<Self>> {
        Self::named(&env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    pub fn named(wanted: &str) -> Result<Vec<Self>> {
        let mut sets = Self::available();
        let mut names = Vec::from_iter(sets.iter().map(|set| set.name()));
        names.dedup();
        let key = |name: &str| name.replace('-', "").to_lowercase();
        sets.retain(|set| key(set.name()).starts_with(&key(wanted)));
        ensure!(!sets.is_empty(), VARIABLE, "this CPU has {}, not `{wanted}`", names.join(", "));
        Ok(sets)
    }

    /// The name that users know.
    pub fn name(self) -> &'static str {
        fn name<S: Simd>(_: S) -> &'static str {
            S::NAME
        }
        with_simd!(self, simd => name(simd))
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] that an [`InstructionSet`] stands for.
macro_rules! with_simd {
    ($set:expr, $simd:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::InstructionSet::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::InstructionSet::Neon($simd) => $body,
            $crate::simd::InstructionSet::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// Defines methods of [`Simd`] by what they do to part `$i` of a vector: a register, or a lane.
macro_rules! by_parts {
    ($i:ident in 0..$parts:expr; $(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ident = $part:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, unused_variables, clippy::macro_metavars_in_unsafe)]
        fn $name(self, $($arg: $ty),*) -> Self::$out {
            let mut vector: Self::$out = bytemuck::Zeroable::zeroed();
            for $i in 0..$parts {
                // SAFETY: a part is computed by intrinsics that touch no memory, from the
                // instruction set that `self` proves to be present.
                vector[$i] = unsafe { $part };
            }
            vector
        }
    )*};
}
use by_parts;

/// Runs `$body` on each tile of a slice with one element a token, as an array of at most `$most`
/// elements whose first token is `$first`. The body is compiled once for each length.
macro_rules! for_tiles {
    ($most:expr, ($first:ident, $sums:ident) => $body:expr) => {{
        let (tokens, mut rest) = ($sums.len(), &mut *$sums);
        for_tiles!(@lengths 8 4 3 2 1; $most, tokens, rest, $first, $sums, $body);
        debug_assert!(rest.is_empty());
    }};
    (@lengths $($length:literal)*; $most:expr, $tokens:ident, $rest:ident, $first:ident, $sums:ident, $body:expr) => {$(
        if const { $length <= $most } {
            let (done, tiles) = ($tokens - $rest.len(), $rest.as_chunks_mut::<$length>());
            for (index, $sums) in tiles.0.iter_mut().enumerate() {
                let $first = done + index * $length;
                $body;
            }
            $rest = tiles.1;
        }
    )*};
}
pub(crate) use for_tiles;

/// Spells a loop out, so that whatever depends on its index is a constant.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)*] => $body:block) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;

/// Spells out a loop over the quads of [`Simd::dot`]'s `$inputs`, of which a slab has eight.
macro_rules! for_quads {
    ($index:ident in $inputs:ident => $body:block) => {
        $crate::simd::unrolled!($index in [0 1 2 3 4 5 6 7] => {
            if $index < $inputs[0].len() $body
        })
    };
}
use for_quads;
