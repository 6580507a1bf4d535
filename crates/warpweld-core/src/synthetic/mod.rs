//! Seeded random weights and small models, for checking a back end against the reference.

mod maker;
mod shape;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

pub use self::shape::{DeltaShape, ExpertsShape, Shape};
use crate::block::{BlockFormat, Coded, Factor};
use crate::{Encoding, Weight, WeightType};

/// A seeded source of values and weights.
#[derive(Debug)]
pub struct Random(Xoshiro256PlusPlus);

impl Random {
    /// The same seed gives the same values on every machine.
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Uniform values with mean zero and the given RMS.
    pub fn values(&mut self, count: usize, rms: f32) -> Vec<f32> {
        (0..count).map(|_| self.0.random_range(-1.0..1.0) * rms * 3f32.sqrt()).collect()
    }

    /// Token ids.
    pub fn tokens(&mut self, count: usize, vocabulary: usize) -> Vec<u32> {
        (0..count).map(|_| self.0.random_range(0..vocabulary as u32)).collect()
    }

    /// A matrix that roughly keeps the size of its input. Every bit of its codes is random.
    ///
    /// # Panics
    /// If `columns` is no whole number of blocks.
    pub fn matrix(&mut self, ty: WeightType, rows: usize, columns: usize) -> Weight {
        let rms = (columns as f32).sqrt().recip();
        let mut bytes = Vec::new();
        match ty.encoding() {
            Encoding::Dense(float) => {
                let values = self.values(rows * columns, rms);
                values.into_iter().for_each(|value| float.write(value, &mut bytes));
            }
            Encoding::Blocks(format) => {
                bytes.resize(rows * columns / format.values * format.bytes, 0);
                self.0.fill_bytes(&mut bytes);
                for block in bytes.chunks_exact_mut(format.bytes) {
                    set_units(format, block, rms * self.0.random_range(0.7..1.3));
                }
            }
            Encoding::Coded(coded) => {
                bytes.resize(rows * columns / Coded::VALUES * coded.bytes, 0);
                self.0.fill_bytes(&mut bytes);
                for block in bytes.chunks_exact_mut(coded.bytes) {
                    let mut values = [0.0; Coded::VALUES];
                    coded.set_unit(block, 1.0);
                    coded.decode(block, &mut values);
                    let squares: f32 = values.iter().map(|value| value * value).sum();
                    coded.set_unit(block, rms / (squares / Coded::VALUES as f32).sqrt());
                }
            }
        }
        Weight::new(ty, rows, columns, bytes.into()).expect("a row is whole blocks")
    }
}

/// Gives a block of random bits the units that centre its values on zero, with about this RMS.
fn set_units(format: &BlockFormat, block: &mut [u8], rms: f32) {
    let groups = format.values / format.group_values;
    let total = |factor: Factor, block: &[u8], power| -> f32 {
        let multiple = |group| factor.multiples.map_or(1, |field| field.read(block, group));
        (0..groups).map(|group| multiple(group).pow(power) as f32).sum::<f32>().max(1.0)
    };
    let codes: Vec<_> = format.codes.integers().map(|code| code as f32).collect();
    let mean = codes.iter().sum::<f32>() / codes.len() as f32;
    let variance = codes.iter().map(|code| (code - mean).powi(2)).sum::<f32>() / codes.len() as f32;
    let unit = rms / (variance * total(format.scale, block, 2) / groups as f32).sqrt();
    format.scale.set_unit(block, unit);
    if let Some(minimum) = format.minimum {
        let ratio = total(format.scale, block, 1) / total(minimum, block, 1);
        minimum.set_unit(block, unit * ratio * mean);
    }
}
