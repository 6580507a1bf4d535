//! Strided tensors, as a launch names them and as a kernel is specialised for them.

use warpweld_core::op::{DType, Layout, Shape, Tensor};
use warpweld_ptx::prelude::*;

use super::vector::Line;

/// The most bytes in one access.
pub const ACCESS_BYTES: usize = 16;

/// A tensor, or an array in the workspace.
#[derive(Clone, Copy)]
pub struct View {
    pub address: u64,
    pub dtype: DType,
    pub layout: Layout,
}

impl From<&Tensor> for View {
    fn from(tensor: &Tensor) -> Self {
        Self { address: tensor.address(), dtype: tensor.dtype(), layout: *tensor.layout() }
    }
}

/// How neighbours along the last axis are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// They are adjacent, and aligned for accesses of this many at once.
    Runs(u32),
    /// One at a time.
    Strided,
    /// They are all the same element.
    Repeated,
}

/// All that a kernel's code depends on of one of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub dtype: DType,
    pub access: Access,
}

record! {
    /// The rest of it.
    pub struct Strided {
        start: Address<u8>,
        /// The bytes between neighbours on each of four axes.
        strides: [u64; 4],
    }
}

impl View {
    /// A view of no memory, for an argument that the kernel does not read.
    pub fn nothing() -> Self {
        let layout = Layout::dense(Shape::new(&[0]).expect("one axis is a shape"));
        Self { address: 0, dtype: DType::F32, layout }
    }

    pub fn sizes(&self) -> [usize; 4] {
        self.layout.shape.padded()
    }

    /// The view with two of its four axes exchanged.
    pub fn swap(self, a: usize, b: usize) -> Self {
        Self { layout: self.layout.swap(a, b), ..self }
    }

    /// The view that starts at `index`, with the same sizes.
    pub fn starting_at(self, index: [usize; 4]) -> Self {
        Self {
            address: self.address + (self.layout.offset(index) * self.dtype.bytes()) as u64,
            ..self
        }
    }

    /// The same strides with other sizes.
    pub fn resized(mut self, shape: Shape) -> Self {
        self.layout.shape = shape;
        self
    }

    /// Its format for vectors of `width` neighbours, which start at multiples of `width`.
    pub fn format(&self, width: u32) -> Format {
        let ([a, b, c, along], bytes) = (self.layout.strides, self.dtype.bytes());
        let access = match along {
            0 if width > 1 => Access::Repeated,
            0 | 1 if along == 1 || self.layout.shape.columns() == 1 => {
                let starts = a | b | c | (self.address as usize / bytes);
                Access::Runs(widest(self.dtype, starts | width as usize))
            }
            _ => Access::Strided,
        };
        Format { dtype: self.dtype, access }
    }

    pub fn strided(&self) -> Strided {
        let strides = self.layout.strides.map(|stride| (stride * self.dtype.bytes()) as u64);
        Strided { start: Address::new(self.address), strides }
    }
}

/// The most elements that fit in one access and divide `count`.
pub fn widest(dtype: DType, count: usize) -> u32 {
    1 << (count | (ACCESS_BYTES / dtype.bytes())).trailing_zeros()
}

impl Strided<Traced> {
    /// The elements along the last axis, at an index of the up to three axes before it.
    pub fn line<const N: usize>(&self, format: Format, index: [Val<u32>; N]) -> Line {
        let steps = index.into_iter().zip(&self.strides[3 - N..]);
        let start =
            steps.fold(self.start, |start, (index, &stride)| start + index.cast::<u64>() * stride);
        Line { start, stride_bytes: self.strides[3], format }
    }
}
