//! Rotary embedding, alone and on the way to the cache.

use std::collections::VecDeque;
use std::sync::Mutex;

use warpweld_core::ensure;
use warpweld_core::op::{Angles, Heads, Op, Rotation, Turn, fixed_turns};
use warpweld_core::plan;

use crate::session::lock;
use crate::{Device, Input, Pairing, Pending, Places, Result, Tensor};

/// The most tables of frequencies that a device remembers.
const MOST_TABLES: usize = 64;

/// How heads are turned. Pair `(a, b)` becomes `(a · cos − b · sin, b · cos + a · sin)`.
///
/// The `P` pairs are the first `2P` values of a head, and the others are copied.
#[derive(Clone, Copy, Debug)]
pub enum Rope<'a> {
    /// Pair `i` of a token at position `p` turns by `p · θ^(−i / P)` radians, to the full precision
    /// of the type at any position.
    Theta {
        /// Which values pair up.
        pairing: Pairing,
        /// θ: typically 10,000.
        theta: f64,
        /// `P`, if it is not half a head.
        pairs: Option<usize>,
        /// What each of the `P` frequencies is multiplied by, if anything.
        factors: Option<&'a [f64]>,
    },
    /// Tables `[T, P]`, in f32 or the heads' type, by the token's index in the call.
    Tables {
        /// Which values pair up.
        pairing: Pairing,
        /// The cosines.
        cos: &'a Tensor,
        /// The sines.
        sin: &'a Tensor,
    },
}

impl Rope<'_> {
    /// Whole heads, by plain θ.
    pub fn new(pairing: Pairing, theta: f64) -> Self {
        Self::Theta { pairing, theta, pairs: None, factors: None }
    }
}

/// The tables that were made for the latest θs, oldest first.
#[derive(Default)]
pub struct Frequencies(Mutex<VecDeque<Table>>);

struct Table {
    theta: f64,
    pairs: usize,
    factors: Option<Vec<f64>>,
    angles: Angles,
}

/// # Rope
///
/// All take f64 too. For the cache and for `places`, see [the cache's ops](#the-key-and-value-cache).
impl Device {
    /// Turns every head of `x`, which is `[T, H, D]`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// // With θ = 1, the one pair turns by a radian a position.
    /// let y = device.rope(&[1.0f32, 0.0], Rope::new(Pairing::Halves, 1.0), 2).to_vec::<f32>()?;
    /// assert!((y[0] - 2f32.cos()).abs() < 1e-5 && (y[1] - 2f32.sin()).abs() < 1e-5);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rope(&self, x: impl Input, rope: Rope, places: impl Into<Places>) -> Pending<'_, 1> {
        self.pending("rope", || {
            self.rotation(
                "rope",
                [turned("x", x.on(self)?, None)],
                false,
                Some(rope),
                places.into(),
            )
        })
    }

    /// Turns `q` of `[B, Hq, T, D]` and `k` of `[B, Hkv, T, D]`, and also writes the turned `k`, bit
    /// for bit, to `key_cache`.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let (cos, sin) = (device.tensor(&[0.0f32], &[1, 1])?, device.tensor(&[1.0f32], &[1, 1])?);
    /// let rope = Rope::Tables { pairing: Pairing::Adjacent, cos: &cos, sin: &sin };
    /// let keys = device.zeros(DType::F32, &[1, 1, 2, 3])?;
    /// let [q, k] = device.rope_qk_append(&[1.0f32; 3], &[1.0f32, 2.0, 3.0], rope, &keys, 1).run()?;
    /// assert_eq!(keys.to_vec::<f32>()?, [0.0, 0.0, 0.0, -2.0, 1.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rope_qk_append(
        &self,
        q: impl Input,
        k: impl Input,
        rope: Rope,
        key_cache: &Tensor,
        places: impl Into<Places>,
    ) -> Pending<'_, 2> {
        self.pending("rope_qk_append", || {
            let parts = [turned("q", q.on(self)?, None), turned("k", k.on(self)?, Some(key_cache))];
            self.rotation("rope_qk_append", parts, true, Some(rope), places.into())
        })
    }

    /// Turns `q` of `[T, Hq, D]` and `k` of `[T, Hkv, D]`, and writes the turned `k` and the
    /// unchanged `v` to the caches.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let caches = [device.zeros(DType::F32, &[1, 8, 2])?, device.zeros(DType::F32, &[1, 8, 2])?];
    /// let (head, rope) = ([1.0f32, 2.0], Rope::new(Pairing::Halves, 1e4));
    /// let [q, k] = device.rope_qkv_append([&head; 3], rope, caches.each_ref(), 5).run()?;
    /// assert_eq!(caches[0].narrow(1, 5..6)?.to_vec::<f32>()?, k.to_vec::<f32>()?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn rope_qkv_append(
        &self,
        [q, k, v]: [impl Input; 3],
        rope: Rope,
        [keys, values]: [&Tensor; 2],
        places: impl Into<Places>,
    ) -> Pending<'_, 2> {
        self.pending("rope_qkv_append", || {
            let parts = [
                turned("q", q.on(self)?, None),
                turned("k", k.on(self)?, Some(keys)),
                copied("v", v.on(self)?, values),
            ];
            self.rotation("rope_qkv_append", parts, false, Some(rope), places.into())
        })
    }

    pub(super) fn rotation<const PARTS: usize>(
        &self,
        op: &'static str,
        parts: [Heads; PARTS],
        head_major: bool,
        rope: Option<Rope>,
        places: Places,
    ) -> Result<Op> {
        let turn =
            rope.map(|rope| self.turn(op, rope, parts[0].input.shape().columns())).transpose()?;
        Ok(Op::Rotation(Rotation { parts: parts.into_iter().collect(), head_major, turn, places }))
    }

    fn turn(&self, op: &'static str, rope: Rope, dim: usize) -> Result<Turn> {
        let (pairing, theta, pairs, factors) = match rope {
            Rope::Tables { pairing, cos, sin } => {
                return Ok(Turn { pairing, angles: Angles::Tables([cos.clone(), sin.clone()]) });
            }
            Rope::Theta { pairing, theta, pairs, factors } => (pairing, theta, pairs, factors),
        };
        ensure!(
            pairs.is_some() || dim.is_multiple_of(2),
            op,
            "D must be even to turn all of it, not {dim}"
        );
        let pairs = pairs.unwrap_or(dim / 2);
        ensure!(pairs <= dim / 2, op, "{pairs} pairs must fit in a head of {dim}");
        let mut tables = lock(&self.session.frequencies.0);
        let is_it = |table: &&Table| {
            (table.theta, table.pairs, table.factors.as_deref()) == (theta, pairs, factors)
        };
        if let Some(table) = tables.iter().find(is_it) {
            return Ok(Turn { pairing, angles: table.angles.clone() });
        }

        ensure!(theta > 0.0 && theta.is_finite(), op, "θ must be positive and finite, not {theta}");
        let mut radians = plan::Rope::new(pairing, pairs, theta).frequencies.to_vec();
        if let Some(factors) = factors {
            let fits = factors.len() == pairs && factors.iter().all(|factor| factor.is_finite());
            ensure!(fits, op, "there must be {pairs} finite factors, one for each pair");
            radians.iter_mut().zip(factors).for_each(|(radians, factor)| *radians *= factor);
        }
        let turns: Vec<u32> = radians
            .iter()
            .map(|&angle| fixed_turns(angle))
            .flat_map(|turns| [turns as u32, (turns >> 32) as u32])
            .collect();
        let angles = Angles::Frequencies {
            radians: self.tensor(&radians, &[pairs])?,
            turns: self.tensor(&turns, &[pairs, 2])?,
        };
        if tables.len() == MOST_TABLES {
            tables.pop_front();
        }
        tables.push_back(Table {
            theta,
            pairs,
            factors: factors.map(Vec::from),
            angles: angles.clone(),
        });
        Ok(Turn { pairing, angles })
    }
}

fn turned(name: &'static str, input: Tensor, cache: Option<&Tensor>) -> Heads {
    Heads { name, input, turned: true, cache: cache.cloned() }
}

pub(super) fn copied(name: &'static str, input: Tensor, cache: &Tensor) -> Heads {
    Heads { name, input, turned: false, cache: Some(cache.clone()) }
}
