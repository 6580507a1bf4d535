//! Finds the block of a format that comes nearest to some values.
//!
//! Each group tries a few scales around the one that just spans its values. Each try gives codes,
//! to which least squares fits a scale and a minimum. The best fit's factors are rounded as the block
//! stores them, and the codes are then chosen again. Errors in large values count for more, since a
//! model's outputs suffer more from them.

use super::encoder::Encoder;
use super::{BlockFormat, Factor, Unit};

/// The most values in a group, and the most groups in a block.
const GROUP_VALUES: usize = 32;
const BLOCK_GROUPS: usize = 16;
/// The sums that run side by side, so that the compiler makes vectors of them.
const LANES: usize = 8;
/// The tries on each side of the spanning scale.
const TRIES: i32 = 4;
/// Added to a small float and taken off again, it rounds it to an integer.
const ROUNDER: f32 = 12_582_912.0;

pub(crate) struct Quantiser {
    format: &'static BlockFormat,
    codes: Encoder,
    /// The scale's multiples, and the minimum's.
    multiples: [Option<Encoder>; 2],
    /// What the spanning scale's reciprocal is multiplied by, for each try.
    stretches: Vec<f32>,
}

/// A group's values, and how much an error in each counts.
struct Group<'a> {
    values: &'a [f32],
    weights: &'a [f32],
}

/// A group's scale and minimum, and by how much they lessen its squared error.
#[derive(Clone, Copy, Default)]
struct Fit {
    factors: [f32; 2],
    gain: f32,
}

impl Quantiser {
    pub fn new(format: &'static BlockFormat) -> Self {
        let (codes, groups) =
            (Encoder::new(format.codes, format.values), format.values / format.group_values);
        let multiples = |factor: Option<Factor>| Some(Encoder::new(factor?.multiples?, groups));
        // Codes of 8 bits have little to gain, and a power of two could not keep it.
        let tries =
            if format.codes.width < 8 && format.scale.unit != Unit::PowerOfTwo { TRIES } else { 0 };
        // The outermost tries move the farthest value by about one code.
        let reach = if format.minimum.is_some() {
            1 << format.codes.width
        } else {
            1 << (format.codes.width - 1)
        };
        let stretch = |step| 1.0 + step as f32 / (TRIES * reach) as f32;
        let mut stretches: Vec<_> = (-tries..=tries).map(stretch).collect();
        if !codes.is_even && tries > 0 {
            // A table may suit the values better the other way round.
            stretches.extend(
                (-tries..=tries).map(|step| stretch(step) * codes.range[1] / codes.range[0]),
            );
        }
        Self {
            format,
            codes,
            multiples: [Some(format.scale), format.minimum].map(multiples),
            stretches,
        }
    }

    /// Fills whole blocks, which start as zeros. Returns whether they could hold the values.
    pub fn quantise(&self, values: &[f32], blocks: &mut [u8]) -> bool {
        let mut blocks =
            values.chunks_exact(self.format.values).zip(blocks.chunks_exact_mut(self.format.bytes));
        values.iter().all(|value| value.is_finite())
            && blocks.all(|(values, block)| self.fill(values, block))
    }

    fn fill(&self, values: &[f32], block: &mut [u8]) -> bool {
        let groups = values.chunks_exact(self.format.group_values);
        let mut factors = [[0.0; BLOCK_GROUPS]; 2];
        for (index, values) in groups.clone().enumerate() {
            [factors[0][index], factors[1][index]] = self.fit(values);
        }
        let stored = [Some(self.format.scale), self.format.minimum].into_iter().flatten();
        for ((factor, multiples), factors) in stored.zip(&self.multiples).zip(&mut factors) {
            store(factor, multiples.as_ref(), &mut factors[..groups.len()], block);
        }
        for (index, values) in groups.enumerate() {
            let [scale, minimum] = factors.map(|factors| factors[index]);
            let per_scale = if scale.is_normal() { scale.recip() } else { 0.0 };
            for (i, value) in (index * values.len()..).zip(values) {
                self.codes.write(block, i, (value + minimum) * per_scale);
            }
        }
        factors.as_flattened().iter().all(|factor| factor.is_finite())
    }

    /// A group's best scale and minimum.
    fn fit(&self, values: &[f32]) -> [f32; 2] {
        let widen =
            |[least, greatest]: [f32; 2], &x: &f32| [lesser(least, x), greater(greatest, x)];
        let [least, greatest] = values.iter().fold([values[0]; 2], widen);
        let extreme = if -least > greatest { least } else { greatest };
        if !extreme.is_normal() {
            return [0.0; 2];
        }
        // The search is in units of the extreme value, so that no sum overflows or vanishes.
        let (unit, count) = (extreme.abs(), values.len());
        let (mut scaled, mut weights) = ([0.0; GROUP_VALUES], [0.0; GROUP_VALUES]);
        scaled.iter_mut().zip(values).for_each(|(scaled, x)| *scaled = x / unit);
        let rms = (scaled.iter().map(|x| x * x).sum::<f32>() / count as f32).sqrt();
        weights.iter_mut().zip(scaled).for_each(|(weight, x)| *weight = rms + x.abs());
        let group = Group { values: &scaled[..count], weights: &weights[..count] };
        let [minimum, span] = match (self.format.minimum, &self.multiples[1]) {
            (None, _) => [0.0, extreme],
            (_, None) => [-least, greatest - least],
            (_, Some(_)) => [-least.min(0.0), greatest - least.min(0.0)],
        };
        let spanning = [span / unit / self.codes.farthest(), minimum / unit];
        let [low, high] = self.codes.range;
        let best = match self.codes.is_even {
            true => {
                self.search(&group, spanning, |x| lesser(greater(x, low), high) + ROUNDER - ROUNDER)
            }
            false => self.search(&group, spanning, |x| self.codes.nearest(x).1),
        };
        best.map(|factor| factor * unit)
    }

    fn search(&self, group: &Group, spanning: [f32; 2], code: impl Fn(f32) -> f32) -> [f32; 2] {
        let [total, values] = group.sums(|x| [1.0, x]);
        let mut best = Fit { factors: spanning, gain: 0.0 };
        for stretch in &self.stretches {
            let per_scale = stretch / spanning[0];
            let [codes, squares, products] = group.sums(|x| {
                let code = code((x + spanning[1]) * per_scale);
                [code, code * code, code * x]
            });
            let spread = total * squares - codes * codes;
            let minimum = (codes * products - squares * values) / spread;
            // Multiples have no sign, so a group cannot have a negative minimum of its own.
            let can_store =
                self.format.minimum.is_some() && (minimum > 0.0 || self.multiples[1].is_none());
            let minimum = if can_store && spread > 0.0 { minimum } else { 0.0 };
            let scale = (products + minimum * codes) / squares;
            let gain = scale * products - minimum * values;
            if gain > best.gain {
                best = Fit { factors: [scale, minimum], gain };
            }
        }
        best.factors
    }
}

impl Group<'_> {
    /// The weighted sums of some functions of the values.
    #[inline(always)]
    fn sums<const N: usize>(&self, terms: impl Fn(f32) -> [f32; N]) -> [f32; N] {
        let mut sums = [[0.0; LANES]; N];
        let (values, weights) =
            (self.values.as_chunks::<LANES>().0, self.weights.as_chunks::<LANES>().0);
        for (values, weights) in values.iter().zip(weights) {
            for lane in 0..LANES {
                let terms = terms(values[lane]);
                (0..N).for_each(|i| sums[i][lane] += weights[lane] * terms[i]);
            }
        }
        sums.map(|[a, b, c, d, e, f, g, h]| ((a + e) + (c + g)) + ((b + f) + (d + h)))
    }
}

/// Unlike `f32::min`, this is one instruction.
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Writes one factor of each group, and replaces them with what the block now holds.
fn store(factor: Factor, multiples: Option<&Encoder>, groups: &mut [f32], block: &mut [u8]) {
    let extreme =
        groups.iter().copied().fold(0.0, |a: f32, b| if b.abs() > a.abs() { b } else { a });
    factor.set_unit(block, extreme / multiples.map_or(1.0, Encoder::farthest));
    let unit = factor.unit(block);
    for (index, value) in groups.iter_mut().enumerate() {
        *value =
            unit * multiples.map_or(1.0, |multiples| multiples.write(block, index, *value / unit));
    }
}

#[cfg(test)]
mod tests {
    use crate::Weight;
    use crate::WeightType::{self, *};
    use crate::synthetic::Random;

    /// Values that are close to normal, with an RMS of 1.
    fn bell(count: usize) -> Vec<f32> {
        Random::new(1)
            .values(8 * count, 8f32.sqrt().recip())
            .chunks(8)
            .map(|terms| terms.iter().sum())
            .collect()
    }

    fn round_trip(values: &[f32], ty: WeightType) -> Vec<f32> {
        Weight::vector(values).quantise(ty).unwrap().decode_row(0)
    }

    #[test]
    fn errors_are_near_the_least_that_the_bits_allow() {
        let bounds = [
            (F16, 0.0003),
            (Q8_0, 0.006),
            (Q6_K, 0.018),
            (Q5_K, 0.037),
            (Q5_1, 0.037),
            (Q5_0, 0.042),
            (Q4_K, 0.073),
            (Q4_1, 0.075),
            (IQ4_NL, 0.077),
            (IQ4_XS, 0.078),
            (Q4_0, 0.084),
            (MXFP4, 0.12),
            (Q3_K, 0.155),
            (Q2_K, 0.3),
        ];
        for ((ty, bound), size) in bounds.into_iter().flat_map(|row| [(row, 0.02), (row, 300.0)]) {
            let values: Vec<_> = bell(1 << 14).iter().map(|x| x * size).collect();
            let squares =
                round_trip(&values, ty).into_iter().zip(&values).map(|(a, b)| (a - b).powi(2));
            let error = (squares.sum::<f32>() / values.len() as f32).sqrt() / size;
            println!("{ty} {error}");
            assert!(error < bound, "{ty} of size {size}: {error}");
        }
    }

    #[test]
    fn zeros_and_constants_survive() {
        for ty in WeightType::IN_FILES.into_iter().filter(|ty| ty.carrier() == *ty) {
            assert_eq!(round_trip(&[0.0; 256], ty), [0.0; 256], "{ty}");
            for constant in [-0.75, 0.75] {
                let found = round_trip(&[constant; 256], ty);
                assert!(found.iter().all(|x| (x - constant).abs() < 2e-3), "{ty}: {}", found[0]);
            }
        }
    }

    #[test]
    fn what_blocks_cannot_hold_is_refused() {
        let refusal =
            |values: &[f32]| Weight::vector(values).quantise(Q4_K).unwrap_err().to_string();
        assert!(refusal(&[0.0; 32]).contains("multiple of 256"));
        for bad in [f32::NAN, f32::INFINITY, 1e30] {
            assert!(refusal(&[&[bad], &bell(255)[..]].concat()).contains("too large for Q4_K"));
        }
    }
}
