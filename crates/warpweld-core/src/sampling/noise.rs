//! Random numbers with no state: SplitMix64, read at a counter made of a position and a token.

/// What the generator's state grows by for each count.
pub const STRIDE: u64 = 0x9E37_79B9_7F4A_7C15;

/// The shifts and multipliers of [`mix`].
pub const ROUNDS: [(u32, u64); 3] =
    [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];

/// Makes each bit of the result depend on every bit of `word`.
pub fn mix(word: u64) -> u64 {
    ROUNDS.iter().fold(word, |word, &(shift, factor)| (word ^ word >> shift).wrapping_mul(factor))
}

/// A value of the standard Gumbel distribution, for `token` as a candidate at `position`.
pub(super) fn gumbel(seed: u64, position: usize, token: u32) -> f32 {
    let count = (position as u64) << 32 | u64::from(token);
    let bits = mix(mix(seed).wrapping_add(count.wrapping_mul(STRIDE))) >> 32;
    let uniform = (bits as f64 + 0.5) / 2f64.powi(32);
    -(-(-uniform).ln_1p()).ln() as f32
}
