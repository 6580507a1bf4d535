//! Where a tensor's elements lie.

use std::fmt;
use std::ops::Deref;

use crate::{Result, ensure};

const MOST_AXES: usize = 4;

/// The sizes of up to four axes. It derefs to a slice of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// The sizes come last, after ones.
    padded: [usize; MOST_AXES],
    rank: usize,
}

impl Shape {
    /// Fails for no axes, more than four, or more elements than any memory holds.
    pub fn new(sizes: &[usize]) -> Result<Self> {
        let rank = sizes.len();
        ensure!((1..=MOST_AXES).contains(&rank), "tensor", "a shape has 1 to 4 axes, not {rank}");
        let count =
            sizes.iter().fold(1u64, |count, &size| count.saturating_mul(size.max(1) as u64));
        ensure!(count < 1 << 48, "tensor", "the shape {sizes:?} is too large");
        let mut padded = [1; MOST_AXES];
        padded[MOST_AXES - rank..].copy_from_slice(sizes);
        Ok(Self { padded, rank })
    }

    /// The sizes as those of four axes, with ones in front.
    pub fn padded(self) -> [usize; MOST_AXES] {
        self.padded
    }

    /// The size of the last axis.
    pub fn columns(self) -> usize {
        self.padded[MOST_AXES - 1]
    }

    /// The product of the other sizes.
    pub fn rows(self) -> usize {
        self.padded[..MOST_AXES - 1].iter().product()
    }

    /// The number of elements.
    pub fn count(self) -> usize {
        self.rows() * self.columns()
    }

    /// This shape with another last axis.
    pub fn with_columns(mut self, columns: usize) -> Result<Self> {
        self.padded[MOST_AXES - 1] = columns;
        Self::new(&self)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.padded[MOST_AXES - self.rank..]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

/// A shape, and the elements from each index to the next along each of its axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The sizes.
    pub shape: Shape,
    /// A stride for each of the [padded](Shape::padded) sizes. It is zero for a size of one.
    pub strides: [usize; MOST_AXES],
}

impl Layout {
    /// `strides` has one stride for each axis of `shape`.
    pub(super) fn new(shape: Shape, strides: &[usize]) -> Self {
        let stride = |axis: usize| strides[axis + shape.rank - MOST_AXES];
        let strides = std::array::from_fn(|i| if shape.padded[i] == 1 { 0 } else { stride(i) });
        Self { shape, strides }
    }

    /// Row-major, with no gaps.
    pub fn dense(shape: Shape) -> Self {
        let strides = [1, 2, 3, 4].map(|inner| shape.padded[inner..].iter().product());
        Self::new(shape, &strides[MOST_AXES - shape.rank..])
    }

    /// Whether it is row-major, with no gaps.
    pub fn is_dense(self) -> bool {
        self.shape.count() == 0 || self == Self::dense(self.shape)
    }

    /// The strides of the shape's own axes.
    pub(super) fn own_strides(&self) -> &[usize] {
        &self.strides[MOST_AXES - self.shape.rank..]
    }

    /// Exchanges two of the four padded axes.
    pub fn swap(mut self, a: usize, b: usize) -> Self {
        self.shape.rank = self.shape.rank.max(MOST_AXES - a.min(b));
        self.shape.padded.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// The place of the element at an index of the four padded axes.
    #[inline]
    pub fn offset(&self, index: [usize; MOST_AXES]) -> usize {
        index.iter().zip(self.strides).map(|(index, stride)| index * stride).sum()
    }

    /// The place of a row's first element, counting rows across all axes but the last.
    #[inline]
    pub fn row_offset(&self, row: usize) -> usize {
        let [_, middle, inner, _] = self.shape.padded;
        self.offset([row / inner / middle, row / inner % middle, row % inner, 0])
    }

    /// The distance between rows, if it is always the same.
    pub fn row_stride(&self) -> Option<usize> {
        let mut axes = self.axes(0..MOST_AXES - 1).rev();
        let (stride, rows) = axes.next().unwrap_or((0, 1));
        let step = |rows: usize, (outer, size)| (outer == stride * rows).then(|| rows * size);
        axes.try_fold(rows, step).map(|_| stride)
    }

    /// The places of all elements, in row-major order.
    pub(super) fn offsets(self) -> impl Iterator<Item = usize> {
        let row = move |row| {
            let start = self.row_offset(row);
            (0..self.shape.columns()).map(move |column| start + column * self.strides[3])
        };
        (0..if self.shape.count() == 0 { 0 } else { self.shape.rows() }).flat_map(row)
    }

    /// The elements from the first through the last. It saturates.
    pub fn span(&self) -> usize {
        if self.shape.count() == 0 {
            return 0;
        }
        let reach = |(stride, size): (usize, usize)| stride.saturating_mul(size - 1);
        self.axes(0..MOST_AXES).map(reach).fold(1, usize::saturating_add)
    }

    /// The largest stride, and the span of what lies at each step along that axis.
    pub(super) fn outermost(mut self) -> (usize, usize) {
        let axis = (0..MOST_AXES).max_by_key(|&axis| self.strides[axis]).unwrap_or(0);
        self.shape.padded[axis] = 1;
        (self.strides[axis], self.span())
    }

    /// Whether each axis steps over all that the finer ones reach, so that no place comes twice.
    pub(super) fn is_nested(&self) -> bool {
        let mut axes = [0, 1, 2, 3].map(|axis| (self.strides[axis], self.shape.padded[axis]));
        axes.sort_unstable();
        let step = |span: usize, &(stride, size): &(usize, usize)| {
            (size <= 1 || stride >= span).then(|| span + stride * size.saturating_sub(1))
        };
        self.shape.count() == 0 || axes.iter().try_fold(1, step).is_some()
    }

    /// The stride and the size of each of these axes that has several steps.
    fn axes(
        &self,
        axes: std::ops::Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        axes.map(|axis| (self.strides[axis], self.shape.padded[axis])).filter(|&(_, size)| size > 1)
    }
}
