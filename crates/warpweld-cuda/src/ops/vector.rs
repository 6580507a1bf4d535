//! A thread's neighbouring elements, between memory and arithmetic.

use warpweld_core::op::DType;
use warpweld_ptx::prelude::*;

use super::view::{Access, Format};
use crate::real::Real;

/// Elements as memory holds them, so that halves take half a register and copies are exact.
#[derive(Clone)]
pub struct Vector {
    pub dtype: DType,
    pub width: usize,
    pub words: Vec<Val<u32>>,
}

impl Vector {
    /// Rounds `values` to `dtype`.
    pub fn of<F: Real>(dtype: DType, values: &[Val<F>]) -> Self {
        let ends = |pair: &[Val<F>]| (pair[0].cast::<f32>(), pair[pair.len() - 1].cast::<f32>());
        let pairs = values.chunks(2).map(ends);
        let words = match dtype {
            DType::F16 => pairs.map(|(low, high)| Val::pack(low, high).bitcast()).collect(),
            DType::BF16 => pairs.map(|(low, high)| Val::pack_bf16(low, high)).collect(),
            DType::F32 | DType::U32 => {
                values.iter().map(|value| value.cast::<f32>().bitcast()).collect()
            }
            DType::F64 => {
                let bits = values.iter().map(|value| value.cast::<f64>().bitcast::<u64>());
                bits.flat_map(|bits| [bits.cast(), (bits >> 32).cast()]).collect()
            }
        };
        Self { dtype, width: values.len(), words }
    }

    pub fn get<F: Real>(&self, index: usize) -> Val<F> {
        let words = &self.words[index * self.dtype.bytes() / 4..];
        match self.dtype {
            DType::F16 => words[0].bitcast::<F16x2>().halves()[index % 2].cast(),
            DType::BF16 if index.is_multiple_of(2) => (words[0] << 16).bitcast::<f32>().cast(),
            DType::BF16 => (words[0] & 0xFFFF_0000u32).bitcast::<f32>().cast(),
            DType::F32 | DType::U32 => words[0].bitcast::<f32>().cast(),
            DType::F64 => {
                (words[1].cast::<u64>() << 32 | words[0].cast::<u64>()).bitcast::<f64>().cast()
            }
        }
    }

    pub fn values<F: Real>(&self) -> Vec<Val<F>> {
        (0..self.width).map(|index| self.get(index)).collect()
    }

    /// This vector where `condition` holds, and `other` elsewhere.
    pub fn or_else(mut self, condition: Val<bool>, other: &Self) -> Self {
        self.words
            .iter_mut()
            .zip(&other.words)
            .for_each(|(word, &other)| *word = select(condition, *word, other));
        self
    }
}

/// The elements along a tensor's last axis.
#[derive(Clone, Copy)]
pub struct Line {
    pub start: Ptr<Global, u8>,
    pub stride_bytes: Val<u64>,
    pub format: Format,
}

impl Line {
    /// The line from element `first` on.
    pub fn skip(self, first: Val<u64>) -> Self {
        let start = match self.format.access {
            Access::Runs(_) => self.start + first * self.format.dtype.bytes() as u64,
            Access::Strided => self.start + first * self.stride_bytes,
            Access::Repeated => self.start,
        };
        Self { start, ..self }
    }

    /// Loads `width` elements from `first` on, where `wanted` holds. The other threads get zeros.
    pub fn load(self, wanted: Val<bool>, first: Val<u32>, width: u32) -> Vector {
        let (dtype, bytes) = (self.format.dtype, self.access_bytes(width));
        let load = |at: Ptr<Global, u32>| match bytes {
            2 => vec![at.cast::<u16>().load_if(wanted, 0u16).cast()],
            4 => at.load_n_if::<1>(wanted, 0u32).into(),
            8 => at.load_n_if::<2>(wanted, 0u32).into(),
            _ => at.load_n_if::<4>(wanted, 0u32).into(),
        };
        let mut words: Vec<Val<u32>> = match self.format.access {
            Access::Repeated => load(self.start.cast()).repeat(width as usize),
            _ => self.places(first, width).flat_map(load).collect(),
        };
        if bytes == 2 && width > 1 {
            words = words
                .chunks(2)
                .map(|halves| halves[0].permute_bytes(halves[1], 0x5410u32))
                .collect();
        }
        Vector { dtype, width: width as usize, words }
    }

    /// Stores `vector` from `first` on, where `wanted` holds.
    pub fn store(self, wanted: Val<bool>, first: Val<u32>, vector: &Vector) {
        let bytes = self.access_bytes(vector.width as u32);
        for (index, at) in self.places(first, vector.width as u32).enumerate() {
            let words = &vector.words[index * bytes / 4..];
            match bytes {
                2 => {
                    at.cast::<u16>().store_if(wanted, (words[0] >> (index as u32 % 2 * 16)).cast())
                }
                4 => at.store_if(wanted, words[0]),
                8 => at.store_n_if(wanted, [words[0], words[1]]),
                _ => at.store_n_if(wanted, [words[0], words[1], words[2], words[3]]),
            }
        }
    }

    /// Loads one element.
    pub fn get<F: Real>(self, wanted: Val<bool>, index: impl Into<Val<u32>>) -> Val<F> {
        self.load(wanted, index.into(), 1).get(0)
    }

    /// Rounds and stores neighbours.
    pub fn put<F: Real>(self, wanted: Val<bool>, first: impl Into<Val<u32>>, values: &[Val<F>]) {
        self.store(wanted, first.into(), &Vector::of(self.format.dtype, values));
    }

    fn run(self, width: u32) -> u32 {
        if let Access::Runs(run) = self.format.access { run.min(width) } else { 1 }
    }

    fn access_bytes(self, width: u32) -> usize {
        self.run(width) as usize * self.format.dtype.bytes()
    }

    /// The address of each access to a vector.
    fn places(self, first: Val<u32>, width: u32) -> impl Iterator<Item = Ptr<Global, u32>> {
        let bytes = self.format.dtype.bytes();
        // Typed sums keep an index's constant part out of the registers.
        let start: Ptr<Global, u8> = match (self.format.access, bytes) {
            (Access::Runs(_), 2) => (self.start.cast::<u16>() + first).cast(),
            (Access::Runs(_), 4) => (self.start.cast::<u32>() + first).cast(),
            (Access::Runs(_), _) => (self.start.cast::<u64>() + first).cast(),
            _ => self.skip(first.cast()).start,
        };
        let places = (0..u64::from(width)).step_by(self.run(width) as usize);
        places.map(move |index| Self { start, ..self }.skip(index.into()).start.cast())
    }
}
