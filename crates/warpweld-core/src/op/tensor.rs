//! Typed, shaped views of a device's memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::{DType, Element, Executor, Layout, Memory, Shape};
use crate::{Error, Result, ensure};

type Sizes = ArrayVec<usize, 4>;

struct Storage {
    memory: Memory,
    executor: Arc<dyn Executor>,
}

/// An array of up to four axes on a device, or a view of one.
///
/// Clones and views share their memory, as in PyTorch, and it lives until the last of them, and the
/// last graph that uses it, has gone. No view reaches outside it.
#[derive(Clone)]
pub struct Tensor {
    storage: Arc<Storage>,
    /// The elements before the first.
    offset: usize,
    dtype: DType,
    layout: Layout,
}

impl Tensor {
    /// A dense tensor in fresh memory. Unless `zeroed`, it may hold anything.
    #[doc(hidden)]
    pub fn allocate(
        executor: &Arc<dyn Executor>,
        dtype: DType,
        shape: Shape,
        zeroed: bool,
    ) -> Result<Self> {
        let memory =
            executor.allocate(shape.count() * dtype.bytes(), zeroed).map_err(
                |error| match error {
                    Error::OutOfMemory { free_bytes, .. } => Error::Device(format!(
                        "not enough device memory for {dtype} {shape:?}: {} MiB are free",
                        free_bytes >> 20
                    )),
                    other => other,
                },
            )?;
        // SAFETY: the memory is this executor's own.
        unsafe { Self::from_memory(executor, memory, dtype, shape) }
    }

    /// A dense tensor that fills `memory`.
    ///
    /// # Safety
    /// `executor` can use the memory, which is aligned for `dtype`, for as long as its owner lives.
    #[doc(hidden)]
    pub unsafe fn from_memory(
        executor: &Arc<dyn Executor>,
        memory: Memory,
        dtype: DType,
        shape: Shape,
    ) -> Result<Self> {
        let held = memory.bytes / dtype.bytes();
        ensure!(held == shape.count(), "tensor", "{held} elements are not {shape:?}");
        let storage = Arc::new(Storage { memory, executor: executor.clone() });
        Ok(Self { storage, offset: 0, dtype, layout: Layout::dense(shape) })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> Shape {
        self.layout.shape
    }

    /// Its shape and its strides.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The address of its first element on the device.
    pub fn address(&self) -> u64 {
        self.storage.memory.address + (self.offset * self.dtype.bytes()) as u64
    }

    /// Whether it is on the device that `executor` drives.
    #[doc(hidden)]
    pub fn belongs_to(&self, executor: &Arc<dyn Executor>) -> bool {
        Arc::ptr_eq(&self.storage.executor, executor)
    }

    /// A view whose first element is `offset` after this tensor's, with one stride for each axis.
    /// Both count elements. A stride of zero repeats what it steps over.
    pub fn view(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        ensure!(shape.len() == strides.len(), "view", "{shape:?} cannot have strides {strides:?}");
        let layout = Layout::new(Shape::new(shape)?, strides);
        let room = self.layout.span();
        if layout.span() == 0 {
            return Ok(Self { layout: Layout::dense(layout.shape), ..self.clone() });
        }
        ensure!(
            offset.saturating_add(layout.span()) <= room,
            "view",
            "{shape:?} with strides {strides:?} at {offset} does not fit in {room} elements"
        );
        Ok(Self { offset: self.offset + offset, layout, ..self.clone() })
    }

    /// A view of `range` along `axis`.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (mut sizes, strides) = self.axes();
        let fits =
            range.start <= range.end && sizes.get(axis).is_some_and(|&size| range.end <= size);
        ensure!(fits, "narrow", "axis {axis} of {sizes:?} has no range {range:?}");
        sizes[axis] = range.len();
        self.view(range.start * strides[axis], &sizes, &strides)
    }

    /// A view with two axes exchanged.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        let (mut sizes, mut strides) = self.axes();
        ensure!(a.max(b) < sizes.len(), "transpose", "{sizes:?} has no axis {}", a.max(b));
        sizes.swap(a, b);
        strides.swap(a, b);
        self.view(0, &sizes, &strides)
    }

    /// A view of the same elements in another shape. The axes that change must be dense.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let (old, new) = (self.layout, Layout::dense(Shape::new(shape)?));
        let kept = old.shape.iter().zip(shape).take_while(|(old, new)| old == new).count();
        let dense = old.own_strides()[kept..] == Layout::dense(old.shape).own_strides()[kept..];
        ensure!(
            old.shape.count() == new.shape.count(),
            "reshape",
            "{:?} cannot become {shape:?}",
            old.shape
        );
        ensure!(dense, "reshape", "{self:?} has gaps, so it must be copied to become {shape:?}");
        let strides = old.own_strides()[..kept].iter().chain(&new.own_strides()[kept..]);
        self.view(0, shape, &strides.copied().collect::<Sizes>())
    }

    /// A view that repeats this tensor along its axes of one, and along new ones in front.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let shape = Shape::new(shape)?;
        let fits = self
            .shape()
            .padded()
            .iter()
            .zip(shape.padded())
            .all(|(&old, new)| old == 1 || old == new);
        ensure!(fits, "broadcast", "{:?} cannot be repeated to {shape:?}", self.shape());
        self.view(0, &shape, &self.layout.strides[4 - shape.len()..])
    }

    fn axes(&self) -> (Sizes, Sizes) {
        let collect = |numbers: &[usize]| numbers.iter().copied().collect();
        (collect(&self.layout.shape), collect(self.layout.own_strides()))
    }

    /// Waits for queued work and returns the elements, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.shape().count());
        self.read(&mut values).map(|()| values)
    }

    /// Like [`to_vec`](Self::to_vec), for a tensor of any type.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        let mut bytes = vec![0; self.shape().count() * self.dtype.bytes()];
        self.read_bytes(&mut bytes)?;
        Ok(bytes.chunks(self.dtype.bytes()).map(|bytes| self.dtype.decode(bytes)).collect())
    }

    /// Waits for queued work and copies the elements to `values`.
    pub fn read<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.expect_host("read", T::DTYPE, values.len())?;
        self.read_bytes(bytemuck::cast_slice_mut(values))
    }

    /// Waits for queued work and replaces the elements by `values`.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        self.expect_host("write", T::DTYPE, values.len())?;
        self.write_bytes(bytemuck::cast_slice(values))
    }

    /// Like [`write`](Self::write), rounding each value to the tensor's type.
    pub fn write_f64(&self, values: &[f64]) -> Result<()> {
        self.expect_host("write", self.dtype, values.len())?;
        self.write_bytes(&self.dtype.encode(values))
    }

    fn expect_host(&self, op: &'static str, dtype: DType, count: usize) -> Result<()> {
        let fits = dtype == self.dtype && count == self.shape().count();
        ensure!(fits, op, "the tensor is {self:?}, and the slice has {count} {dtype} values");
        Ok(())
    }

    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        if self.layout.is_dense() {
            return self.read_span(bytes);
        }
        let (size, span) = (self.dtype.bytes(), self.span()?);
        for (element, offset) in bytes.chunks_exact_mut(size).zip(self.layout.offsets()) {
            element.copy_from_slice(&span[offset * size..][..size]);
        }
        Ok(())
    }

    fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        if self.layout.is_dense() {
            return self.write_span(bytes);
        }
        let (size, mut span) = (self.dtype.bytes(), self.span()?);
        for (element, offset) in bytes.chunks_exact(size).zip(self.layout.offsets()) {
            span[offset * size..][..size].copy_from_slice(element);
        }
        self.write_span(&span)
    }

    /// The bytes from the first element through the last, gaps included.
    fn span(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.span_bytes()];
        self.read_span(&mut bytes).map(|()| bytes)
    }

    fn span_bytes(&self) -> usize {
        self.layout.span() * self.dtype.bytes()
    }

    fn read_span(&self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: a view's span lies in its storage, which is alive.
        unsafe { self.storage.executor.read(self.address(), &mut bytes[..self.span_bytes()]) }
    }

    fn write_span(&self, bytes: &[u8]) -> Result<()> {
        // SAFETY: a view's span lies in its storage, which is alive.
        unsafe { self.storage.executor.write(self.address(), &bytes[..self.span_bytes()]) }
    }

    /// Whether both are the very same elements, in the same order.
    pub(super) fn coincides_with(&self, other: &Self) -> bool {
        let place = |tensor: &Self| {
            (tensor.address(), tensor.dtype, tensor.shape().padded(), tensor.layout.strides)
        };
        place(self) == place(other)
    }

    /// Whether two tensors of one device may share a byte. Slices of one matrix's columns do not.
    pub(super) fn may_overlap(&self, other: &Self) -> bool {
        let (low, high) =
            if self.address() <= other.address() { (self, other) } else { (other, self) };
        let distance = (high.address() - low.address()) as usize;
        if distance >= low.span_bytes() || high.span_bytes() == 0 {
            return false;
        }
        let [(period, low_bytes), (high_period, high_bytes)] = [low, high].map(|tensor| {
            let ((stride, span), size) = (tensor.layout.outermost(), tensor.dtype.bytes());
            (stride * size, span * size)
        });
        let interleaves = |phase| low_bytes <= phase && phase + high_bytes <= period;
        !(period == high_period && distance.checked_rem(period).is_some_and(interleaves))
    }
}

/// Its type and shape, and its strides if it has gaps: `bf16 [2, 64]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape())?;
        if self.layout.is_dense() {
            Ok(())
        } else {
            write!(f, " by {:?}", self.layout.own_strides())
        }
    }
}
