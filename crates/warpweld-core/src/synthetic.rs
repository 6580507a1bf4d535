//! Seeded random weights and small models, for checking a back end against the reference.

use half::f16;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

use crate::block::{BlockFormat, Factor};
use crate::plan::{Attention, Heads, Linear, Norm, Pairing, Rope, Step};
use crate::{Encoding, Plan, Weight, WeightType, Weights};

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
    let set = |factor: Factor, block: &mut [u8], unit| {
        block[factor.unit_byte..][..2].copy_from_slice(&f16::from_f32(unit).to_le_bytes());
    };
    let levels = (1 << format.codes.width) as f32;
    let unit = rms * 12f32.sqrt() / levels / (total(format.scale, block, 2) / groups as f32).sqrt();
    set(format.scale, block, unit);
    if let Some(minimum) = format.minimum {
        let ratio = total(format.scale, block, 1) / total(minimum, block, 1);
        set(minimum, block, unit * ratio * (levels - 1.0) / 2.0);
    }
}

/// The sizes and options of a random model.
#[derive(Clone, Debug)]
pub struct Shape {
    /// The number of layers, each with attention and a feed-forward network.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The inner width of the feed-forward network.
    pub ffn: usize,
    /// The shape of attention.
    pub heads: Heads,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The types that the matrices take in turn.
    pub types: Vec<WeightType>,
    /// How rope pairs values.
    pub pairing: Pairing,
    /// Whether the layers' products have biases.
    pub biases: bool,
    /// Whether the heads of q and k are normalised.
    pub head_norms: bool,
    /// Whether the logits come from the embedding table.
    pub tied: bool,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            layers: 2,
            hidden: 256,
            ffn: 512,
            heads: Heads { query: 4, kv: 2, dim: 64 },
            vocabulary: 300,
            types: WeightType::ALL.to_vec(),
            pairing: Pairing::Adjacent,
            biases: false,
            head_norms: false,
            tied: false,
        }
    }
}

impl Shape {
    /// A plan of this shape, and weights for it.
    pub fn model(&self, seed: u64) -> (Plan, Weights) {
        let Self { hidden, ffn, heads, vocabulary, .. } = *self;
        let mut maker =
            Maker { shape: self, random: Random::new(seed), weights: Weights::new(), matrices: 0 };
        let table = maker.matrix(vocabulary, hidden);
        let mut steps = vec![Step::Embed { table: table.clone() }];
        for _ in 0..self.layers {
            steps.extend([
                Step::Qkv {
                    norm: maker.norm(hidden),
                    parts: heads.widths().map(|width| maker.linear(width, hidden)),
                },
                Step::Attention(Attention {
                    heads,
                    scale: (heads.dim as f32).sqrt().recip(),
                    head_norms: self.head_norms.then(|| [(); 2].map(|()| maker.norm(heads.dim))),
                    rope: Rope::new(self.pairing, heads.dim / 2, 1e4),
                }),
                Step::AddProjection(maker.linear(hidden, heads.widths()[0])),
                Step::GateUp {
                    norm: maker.norm(hidden),
                    gate: maker.linear(ffn, hidden),
                    up: maker.linear(ffn, hidden),
                },
                Step::AddProjection(maker.linear(hidden, ffn)),
            ]);
        }
        let output = Linear::new(if self.tied { table } else { maker.matrix(vocabulary, hidden) });
        steps.push(Step::Logits { norm: maker.norm(hidden), output });
        (Plan { hidden, vocabulary, steps }, maker.weights)
    }
}

/// Makes a model's weights, and names them by number.
struct Maker<'a> {
    shape: &'a Shape,
    random: Random,
    weights: Weights,
    matrices: usize,
}

impl Maker<'_> {
    fn add(&mut self, weight: Weight) -> String {
        let name = format!("weight.{}", self.weights.len());
        self.weights.insert(name.clone(), weight);
        name
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> String {
        let ty = self.shape.types[self.matrices % self.shape.types.len()];
        self.matrices += 1;
        let weight = self.random.matrix(ty, rows, columns);
        self.add(weight)
    }

    fn vector(&mut self, width: usize, mean: f32) -> String {
        let values: Vec<f32> = self.random.values(width, 0.1).iter().map(|x| mean + x).collect();
        self.add(Weight::vector(&values))
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm { weight: self.vector(width, 1.0), eps: 1e-5 }
    }

    fn linear(&mut self, rows: usize, columns: usize) -> Linear {
        let weight = self.matrix(rows, columns);
        Linear { weight, bias: self.shape.biases.then(|| self.vector(rows, 0.0)) }
    }
}
