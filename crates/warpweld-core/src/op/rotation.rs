//! Rotary embedding and appending to the cache.

use std::f64::consts::TAU;

use arrayvec::ArrayVec;

use super::signature::Signature;
use super::{DType, Layout, Places, Tensor};
use crate::plan::Pairing;
use crate::{Result, ensure};

/// An angle in units of 2⁻⁶⁴ revolutions. Times a position it wraps exactly, where an f32 angle
/// would be off by 0.03 radians at a million.
pub fn fixed_turns(radians: f64) -> u64 {
    ((radians / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64
}

/// Takes the heads of up to three tensors to outputs, to caches or to both, and turns some on the way.
pub struct Rotation {
    /// The tensors. They share their tokens and their head size.
    pub parts: ArrayVec<Heads, 3>,
    /// Whether inputs and outputs are `[B, H, T, D]`, rather than `[B, T, H, D]`.
    pub head_major: bool,
    /// How the parts that have outputs are turned. The others are copied.
    pub turn: Option<Turn>,
    /// The tokens' places.
    pub places: Places,
}

/// One tensor of a [`Rotation`].
pub struct Heads {
    /// What the op's documentation calls it.
    pub name: &'static str,
    /// The heads.
    pub input: Tensor,
    /// Whether they are turned, and then go to the next of the outputs.
    pub turned: bool,
    /// The cache that they go to, if any.
    pub cache: Option<Tensor>,
}

/// How the first `2P` values of a head are turned.
pub struct Turn {
    /// Which of them pair up.
    pub pairing: Pairing,
    /// By how much.
    pub angles: Angles,
}

/// The angles of `P` pairs.
#[derive(Clone)]
pub enum Angles {
    /// Cosines and sines, each `[T, P]`, by the token's index in the call.
    Tables([Tensor; 2]),
    /// The angle for one position, which the token's position multiplies.
    Frequencies {
        /// f64 `[P]`.
        radians: Tensor,
        /// u32 `[P, 2]`: the low and the high word of their [`fixed_turns`].
        turns: Tensor,
    },
}

impl Turn {
    /// The number of pairs.
    pub fn pairs(&self) -> usize {
        let (Angles::Tables([each, _]) | Angles::Frequencies { radians: each, .. }) = &self.angles;
        each.shape().columns()
    }

    fn check<'a>(
        &'a self,
        signature: &mut Signature<'a>,
        dtype: DType,
        [tokens, dim]: [usize; 2],
    ) -> Result<()> {
        let pairs = self.pairs();
        ensure!(2 * pairs <= dim, signature.op, "{pairs} pairs must fit in a head of {dim}");
        match &self.angles {
            Angles::Tables([cos, sin]) => {
                let dtypes = [dtype, DType::F32];
                signature.rows(("cos", cos), &dtypes[usize::from(dtype == DType::F32)..])?;
                signature.expect_shape(("cos", cos), &[tokens, pairs])?;
                signature.exactly(("sin", sin), cos.dtype(), &[tokens, pairs])
            }
            Angles::Frequencies { radians, turns } => {
                signature.exactly(("the frequencies", radians), DType::F64, &[pairs])?;
                signature.indices(("the turns", turns), ["P", "2"])?;
                signature.expect_shape(("the turns", turns), &[pairs, 2])
            }
        }
    }
}

impl Rotation {
    /// The layout of an input or an output as `[B, T, H, D]`.
    pub fn by_token(&self, tensor: &Tensor) -> Layout {
        if self.head_major { tensor.layout().swap(1, 2) } else { *tensor.layout() }
    }

    /// `[B, T, D]`.
    pub fn sizes(&self) -> [usize; 3] {
        let [batches, tokens, _, dim] = self.by_token(&self.parts[0].input).shape.padded();
        [batches, tokens, dim]
    }

    /// Each part, with its output if it has one.
    pub fn with_outputs<'a>(
        &'a self,
        outputs: &'a [Tensor],
    ) -> impl Iterator<Item = (&'a Heads, Option<&'a Tensor>)> {
        let mut outputs = outputs.iter();
        self.parts.iter().map(move |part| (part, if part.turned { outputs.next() } else { None }))
    }

    /// One of the caches, which all have the same pages and slots.
    pub fn cache(&self) -> Option<&Tensor> {
        self.parts.iter().find_map(|part| part.cache.as_ref())
    }

    pub(super) fn check<'a>(&'a self, signature: &mut Signature<'a>) -> Result<()> {
        let (op, [batches, tokens, dim]) = (signature.op, self.sizes());
        let dtype = self.parts[0].input.dtype();
        let dtypes = if DType::FLOATS.contains(&dtype) { &[dtype] } else { DType::FLOATS };
        let mut cache_names = ["the key cache", "the value cache"].into_iter();
        for Heads { name, input, turned, cache } in &self.parts {
            signature.axes((name, input), dtypes, ["B", "T", "H", "D"])?;
            let heads = self.by_token(input).shape.padded()[2];
            let (outer, inner) = if self.head_major { (heads, tokens) } else { (tokens, heads) };
            let shape = [batches, outer, inner, dim];
            signature.expect_shape(
                (name, input),
                &shape[usize::from(batches == 1 && !self.head_major)..],
            )?;
            if *turned {
                signature.output_over(1, dtype, &input.shape())?;
            }
            if let Some((cache, first)) = cache.as_ref().zip(self.cache()) {
                let named = (cache_names.next().expect("there are two caches at most"), cache);
                let [pages, _, slots, _] = first.shape().padded();
                signature.cache(named, dtypes)?;
                signature
                    .expect_shape(named, &[pages, heads, slots, dim][usize::from(pages == 1)..])?;
            }
        }
        match &self.turn {
            Some(turn) => turn.check(signature, dtype, [tokens, dim])?,
            None => ensure!(signature.outputs.is_empty(), op, "heads must have angles to turn by"),
        }
        self.places.check(signature, [batches, tokens], self.cache())
    }
}
