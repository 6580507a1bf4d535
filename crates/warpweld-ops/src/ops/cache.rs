//! Writing to the key and value cache, and attending over it.

use warpweld_core::op::{Attention, Compaction, Op};

use super::rope::copied;
use crate::{Device, Input, Pending, Places, Tensor};

/// # The key and value cache
///
/// Keys and values are separate tensors of one shape. A dense cache is `[Hkv, S, D]`, or
/// `[B, Hkv, S, D]` for `B` sequences. A paged one is `[pages, Hkv, S, D]`, with `S` positions to a
/// page, and its table is part of the [`Places`]. Slots that a call does not name stay untouched.
impl Device {
    /// Copies `k` and `v`, each `[T, Hkv, D]`, to their places, bit for bit. It takes f64 too.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let caches = [device.zeros(DType::F32, &[1, 3, 1])?, device.zeros(DType::F32, &[1, 3, 1])?];
    /// let position = device.tensor(&[1u32], &[1])?;
    /// device.kv_append([&[7.0f32], &[8.0]], caches.each_ref(), &position).run()?;
    /// assert_eq!(caches[1].to_vec::<f32>()?, [0.0, 8.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn kv_append(
        &self,
        [k, v]: [impl Input; 2],
        [keys, values]: [&Tensor; 2],
        places: impl Into<Places>,
    ) -> Pending<'_, 0> {
        self.pending("kv_append", || {
            let parts = [copied("k", k.on(self)?, keys), copied("v", v.on(self)?, values)];
            self.rotation("kv_append", parts, false, None, places.into())
        })
    }

    /// Moves `count` slots of each head of both dense caches from `source` to the start. The two
    /// ranges may overlap, and keys are not turned again. It takes f64 too.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let cache = || device.tensor(&[1.0f32, 2.0, 3.0], &[1, 3, 1]);
    /// let (keys, values) = (cache()?, cache()?);
    /// device.kv_compact([&keys, &values], 1, 2).run()?;
    /// assert_eq!(keys.to_vec::<f32>()?, [2.0, 3.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn kv_compact(&self, caches: [&Tensor; 2], source: usize, count: usize) -> Pending<'_, 0> {
        self.pending("kv_compact", || {
            Ok(Op::Compaction(Compaction { caches: caches.map(Tensor::clone), source, count }))
        })
    }

    /// `softmax(scale · q · kᵀ) · v`, over the positions up to each query's own, or over the last
    /// `window` of them. The queries' own keys and values must be in the cache.
    ///
    /// `q` and the output are `[T, Hq, D]`, and `D` is 64, 96, 128 or 256. Query head `h` reads cache
    /// head `h / (Hq / Hkv)`. Slots that no query sees may hold NaN. A GPU multiplies in f16, so
    /// there keys, values and `scale · q` must be within ±45,000. The result for a query whose place
    /// on the device is outside the cache is arbitrary.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let keys = device.zeros(DType::F32, &[1, 2, 64])?;
    /// let values = device.tensor(&[[1.0f32; 64], [3.0; 64]].concat(), &[1, 2, 64])?;
    /// let y = device.attention(&[1.0f32; 64], [&keys, &values], 1, 0.125, None);
    /// assert_eq!(y.to_vec::<f32>()?, [2.0; 64]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn attention(
        &self,
        q: impl Input,
        caches: [&Tensor; 2],
        places: impl Into<Places>,
        scale: f32,
        window: Option<u32>,
    ) -> Pending<'_, 1> {
        self.pending("attention", || {
            let (caches, window) = (caches.map(Tensor::clone), window.unwrap_or(u32::MAX));
            Ok(Op::Attention(Attention {
                queries: q.on(self)?,
                caches,
                places: places.into(),
                scale,
                window,
            }))
        })
    }
}
