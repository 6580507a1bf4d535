//! Reading and writing tensors, which may share their memory. Only a single conversion borrows it.

use std::marker::PhantomData;
use std::{ptr, slice};

use half::f16;
use half::slice::HalfFloatSliceExt;
use warpweld_core::op::{DType, Layout, Tensor};

use super::real::Real;

/// The halves that are converted at once.
const BATCH: usize = 128;

/// A tensor of the running call.
#[derive(Clone, Copy)]
pub struct View<'a> {
    address: usize,
    dtype: DType,
    pub layout: Layout,
    tensor: PhantomData<&'a Tensor>,
}

/// Its elements along the last axis, from one of them on.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    address: usize,
    dtype: DType,
    stride: usize,
    len: usize,
    tensor: PhantomData<&'a Tensor>,
}

impl<'a> View<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let (address, dtype) = (tensor.address() as usize, tensor.dtype());
        Self { address, dtype, layout: *tensor.layout(), tensor: PhantomData }
    }

    /// The view with two of its four axes exchanged.
    pub fn swap(self, a: usize, b: usize) -> Self {
        Self { layout: self.layout.swap(a, b), ..self }
    }

    /// The line from an index of the last `N` axes on.
    #[inline(always)]
    pub fn at<const N: usize>(&self, last: [usize; N]) -> Line<'a> {
        let (mut index, sizes) = ([0; 4], self.layout.shape.padded());
        index[4 - N..].copy_from_slice(&last);
        assert!((0..3).all(|axis| index[axis] < sizes[axis]) && index[3] <= sizes[3]);
        self.line(self.layout.offset(index), sizes[3] - index[3])
    }

    /// A whole row, counting across all axes but the last.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Line<'a> {
        assert!(row < self.layout.shape.rows());
        self.line(self.layout.row_offset(row), self.layout.shape.columns())
    }

    #[inline(always)]
    fn line(&self, offset: usize, len: usize) -> Line<'a> {
        let (address, stride) =
            (self.address + offset * self.dtype.bytes(), self.layout.strides[3]);
        Line { address, dtype: self.dtype, stride, len, tensor: PhantomData }
    }
}

/// An element of a dense tensor of u32.
pub fn index(tensor: &Tensor, at: usize) -> u32 {
    let (view, mut value) = (View::new(tensor), [0.0f64]);
    let columns = view.layout.shape.columns();
    view.row(at / columns).skip(at % columns).load(&mut value);
    value[0] as u32
}

impl Line<'_> {
    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        assert!(count <= self.len);
        Self {
            address: self.address + count * self.stride * self.dtype.bytes(),
            len: self.len - count,
            ..self
        }
    }

    /// Fills `values` from the start of the line.
    #[inline(always)]
    pub fn load<F: Real>(self, values: &mut [F]) {
        match self.dtype {
            DType::F32 => self.gather(values, |x: f32| F::of(x.into())),
            DType::F64 => self.gather(values, F::of),
            DType::U32 => self.gather(values, |x: u32| F::of(x.into())),
            DType::BF16 => {
                self.gather(values, |x: u16| F::of(f32::from_bits(u32::from(x) << 16).into()))
            }
            DType::F16 => {
                let (mut halves, mut floats) = ([f16::ZERO; BATCH], [0.0; BATCH]);
                for (batch, values) in values.chunks_mut(BATCH).enumerate() {
                    self.skip(batch * BATCH).gather(&mut halves[..values.len()], |x| x);
                    halves.convert_to_f32_slice(&mut floats);
                    values.iter_mut().zip(floats).for_each(|(value, x)| *value = F::of(x.into()));
                }
            }
        }
    }

    /// Rounds `values` into the start of the line.
    ///
    /// # Safety
    /// No other task touches those elements.
    #[inline(always)]
    pub unsafe fn store<F: Real>(self, values: &[F]) {
        let single = |x: F| x.into() as f32;
        // SAFETY: the caller promises the same.
        unsafe {
            match self.dtype {
                DType::F32 | DType::U32 => self.scatter(values, single),
                DType::F64 => self.scatter(values, |x| -> f64 { x.into() }),
                DType::BF16 => self.scatter(values, |x| round_to_bf16(single(x))),
                DType::F16 => {
                    let (mut halves, mut floats) = ([f16::ZERO; BATCH], [0.0; BATCH]);
                    for (batch, values) in values.chunks(BATCH).enumerate() {
                        floats.iter_mut().zip(values).for_each(|(float, &x)| *float = single(x));
                        halves.convert_from_f32_slice(&floats);
                        self.skip(batch * BATCH).scatter(&halves[..values.len()], |x| x);
                    }
                }
            }
        }
    }

    /// Copies the bits of `source`, which is as long and of the same type, and may be this line.
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    #[inline(always)]
    pub unsafe fn copy(self, source: Line) {
        assert!(self.dtype == source.dtype && self.len == source.len);
        let run = if self.stride == 1 && source.stride == 1 { self.len.max(1) } else { 1 };
        for first in (0..self.len).step_by(run) {
            let [from, to] = [source.skip(first).address, self.skip(first).address]
                .map(ptr::with_exposed_provenance_mut::<u8>);
            // SAFETY: both runs lie in their lines, and the caller keeps other tasks away.
            unsafe { ptr::copy(from, to, run * self.dtype.bytes()) };
        }
    }

    #[inline(always)]
    fn gather<T: Copy, F>(self, values: &mut [F], convert: impl Fn(T) -> F) {
        let start = self.start::<T>(values.len());
        if self.stride == 1 {
            // SAFETY: the elements lie in the line, and tasks that store promise to have theirs alone.
            let stored = unsafe { slice::from_raw_parts(start, values.len()) };
            for (value, &stored) in values.iter_mut().zip(stored) {
                *value = convert(stored);
            }
            return;
        }
        for (at, value) in values.iter_mut().enumerate() {
            // SAFETY: as above.
            *value = convert(unsafe { start.add(at * self.stride).read() });
        }
    }

    #[inline(always)]
    unsafe fn scatter<T, F: Copy>(self, values: &[F], convert: impl Fn(F) -> T) {
        let start = self.start::<T>(values.len());
        if self.stride == 1 {
            // SAFETY: the elements lie in the line, and the caller keeps other tasks away from them.
            let stored = unsafe { slice::from_raw_parts_mut(start, values.len()) };
            for (stored, &value) in stored.iter_mut().zip(values) {
                *stored = convert(value);
            }
            return;
        }
        for (at, &value) in values.iter().enumerate() {
            // SAFETY: as above.
            unsafe { start.add(at * self.stride).write(convert(value)) };
        }
    }

    #[inline(always)]
    fn start<T>(self, count: usize) -> *mut T {
        assert!(count <= self.len && size_of::<T>() == self.dtype.bytes());
        ptr::with_exposed_provenance_mut(self.address)
    }
}

/// The bits of the nearest `bf16`, with no branch, so that loops of it are vectorised.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7FFF).wrapping_add(bits >> 16 & 1);
    (if value.is_nan() { bits | 1 << 22 } else { rounded } >> 16) as u16
}
