//! A model, described once for every device and weight format.
//!
//! A plan is a list of steps over named weights. For each token the steps pass three vectors along:
//! the *residual* stream, the *projections* q, k and v, and a sublayer's *inner* activation.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Error, Result, Weight, Weights, ensure};

/// A decoder-only transformer.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of token ids, and of logits.
    pub vocabulary: usize,
    /// The steps: [`Step::Embed`], sublayers, then [`Step::Logits`].
    pub steps: Vec<Step>,
}

/// One fused operation. A GPU runs each as one kernel when it decodes.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// `residual = table[token]`.
    Embed {
        /// One row a token id.
        table: String,
    },
    /// `projections = [q, k, v] · norm(residual)`.
    Qkv {
        /// The norm before the products.
        norm: Norm,
        /// The matrices of q, k and v.
        parts: [Linear; 3],
    },
    /// Rotates q and k, appends k and v to the cache, and sets `inner` to causal attention over it.
    Attention(Attention),
    /// `inner = silu(gate · z) ⊙ (up · z)`, where `z = norm(residual)`.
    GateUp {
        /// The norm before the products.
        norm: Norm,
        /// The matrix whose product goes through SiLU.
        gate: Linear,
        /// The matrix whose product does not.
        up: Linear,
    },
    /// `residual += linear · inner`.
    AddProjection(Linear),
    /// `logits = output · norm(residual)`, for the tokens whose logits are wanted.
    Logits {
        /// The final norm.
        norm: Norm,
        /// One row a token id. It may be the embedding table.
        output: Linear,
    },
}

/// RMS normalisation: `x / √(mean(x²) + eps) · weight`.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    /// A vector as wide as the input.
    pub weight: String,
    /// What keeps the root from zero.
    pub eps: f32,
}

/// `weight · x + bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    /// A matrix with one row for each output.
    pub weight: String,
    /// A vector with one value for each output.
    pub bias: Option<String>,
}

impl Linear {
    /// A product with no bias.
    pub fn new(weight: impl Into<String>) -> Self {
        Self { weight: weight.into(), bias: None }
    }
}

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// The number of query heads.
    pub query: usize,
    /// The number of key and value heads, which divides `query`.
    pub kv: usize,
    /// The values in a head.
    pub dim: usize,
}

impl Heads {
    /// The query heads that share one key head. Query head `h` reads key head `h / group`.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The widths of q, k and v.
    pub fn widths(self) -> [usize; 3] {
        [self.query, self.kv, self.kv].map(|heads| heads * self.dim)
    }

    /// The bytes that one token's keys and values take in one layer's f16 cache.
    pub fn cache_bytes_per_token(self) -> usize {
        2 * self.kv * self.dim * 2
    }
}

/// An attention step. Each has a cache of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// The shape.
    pub heads: Heads,
    /// What q·k is multiplied by before the softmax.
    pub scale: f32,
    /// Norms over each head of q and of k, before they are rotated.
    pub head_norms: Option<[Norm; 2]>,
    /// The rotation.
    pub rope: Rope,
}

/// Which two values of a head form rotary pair `i` of `P`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + P`, as in GPT-NeoX.
    Halves,
}

impl Pairing {
    /// The places of pair `pair` of `pairs` in a head.
    pub fn places(self, pair: usize, pairs: usize) -> [usize; 2] {
        match self {
            Self::Adjacent => [2 * pair, 2 * pair + 1],
            Self::Halves => [pair, pair + pairs],
        }
    }
}

/// Rotary position embedding. Values of a head beyond its pairs are left as they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// How values are paired.
    pub pairing: Pairing,
    /// The radians that each pair turns for one position, with any context scaling applied.
    pub frequencies: Arc<[f64]>,
}

impl Rope {
    /// Pair `i` turns by `theta^(−i / pairs)` radians a position.
    pub fn new(pairing: Pairing, pairs: usize, theta: f64) -> Self {
        let frequencies = (0..pairs).map(|i| theta.powf(-(i as f64) / pairs as f64)).collect();
        Self { pairing, frequencies }
    }
}

impl Plan {
    /// The attention steps, in order.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.steps.iter().filter_map(|step| match step {
            Step::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// The bytes that one token takes in the caches of all layers.
    pub fn cache_bytes_per_token(&self) -> usize {
        self.attentions().map(|attention| attention.heads.cache_bytes_per_token()).sum()
    }

    /// Checks that the steps fit together and that each weight exists in the shape that its step
    /// needs, so that back ends may rely on both. Returns the names of the weights that are read.
    pub fn check(&self, weights: &Weights) -> Result<BTreeSet<&str>> {
        let [Step::Embed { table }, sublayers @ .., Step::Logits { norm, output }] =
            &self.steps[..]
        else {
            return Err(Error::invalid("plan", "it must start with Embed and end with Logits"));
        };
        let (hidden, vocabulary) = (self.hidden, self.vocabulary);
        let mut shapes = Shapes { weights, read: BTreeSet::new() };
        shapes.expect(table, [vocabulary, hidden])?;
        let mut rest = sublayers;
        while !rest.is_empty() {
            let (inner, after) = match rest {
                [Step::Qkv { norm, parts }, Step::Attention(attention), after @ ..] => {
                    shapes.norm(norm, hidden)?;
                    shapes.attention(attention)?;
                    let widths = attention.heads.widths();
                    for (part, width) in parts.iter().zip(widths) {
                        shapes.linear(part, [width, hidden])?;
                    }
                    (widths[0], after)
                }
                [Step::GateUp { norm, gate, up }, after @ ..] => {
                    let inner = shapes.find(&gate.weight)?.rows();
                    shapes.norm(norm, hidden)?;
                    shapes.linear(gate, [inner, hidden])?;
                    shapes.linear(up, [inner, hidden])?;
                    (inner, after)
                }
                _ => return Err(Error::invalid("plan", "a sublayer starts with Qkv or GateUp")),
            };
            let [Step::AddProjection(linear), after @ ..] = after else {
                return Err(Error::invalid("plan", "a sublayer ends with AddProjection"));
            };
            shapes.linear(linear, [hidden, inner])?;
            rest = after;
        }
        shapes.norm(norm, hidden)?;
        shapes.linear(output, [vocabulary, hidden])?;
        Ok(shapes.read)
    }
}

/// Looks weights up, checks their shapes and notes their names.
struct Shapes<'plan, 'weights> {
    weights: &'weights Weights,
    read: BTreeSet<&'plan str>,
}

impl<'plan> Shapes<'plan, '_> {
    fn find(&self, name: &str) -> Result<&Weight> {
        self.weights.get(name).ok_or_else(|| Error::MissingWeight(name.into()))
    }

    fn expect(&mut self, name: &'plan str, expected: [usize; 2]) -> Result<()> {
        let weight = self.find(name)?;
        let found = [weight.rows(), weight.columns()];
        if found != expected {
            return Err(Error::WeightShape { name: name.into(), expected, found });
        }
        ensure!(!found.contains(&0), "plan", "tensor `{name}` is empty");
        self.read.insert(name);
        Ok(())
    }

    fn norm(&mut self, norm: &'plan Norm, width: usize) -> Result<()> {
        ensure!(norm.eps >= 0.0, "rms_norm", "eps is {} for `{}`", norm.eps, norm.weight);
        self.expect(&norm.weight, [1, width])
    }

    fn linear(&mut self, linear: &'plan Linear, shape: [usize; 2]) -> Result<()> {
        self.expect(&linear.weight, shape)?;
        linear.bias.iter().try_for_each(|bias| self.expect(bias, [1, shape[0]]))
    }

    fn attention(&mut self, attention: &'plan Attention) -> Result<()> {
        let Heads { query, kv, dim } = attention.heads;
        ensure!(
            query > 0 && query.is_multiple_of(kv) && query.checked_mul(dim).is_some(),
            "attention",
            "{query} query heads of {dim} cannot share {kv} key heads"
        );
        let pairs = attention.rope.frequencies.len();
        ensure!(2 * pairs <= dim, "rope", "{pairs} pairs do not fit in a head of {dim}");
        attention.head_norms.iter().flatten().try_for_each(|norm| self.norm(norm, dim))
    }
}
