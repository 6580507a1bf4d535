//! What an op reads and writes, gathered while its arguments are checked.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::{DType, Executor, MOST_OUTPUTS, Shape, Tensor};
use crate::{Result, ensure};

/// The most rows in a tensor, and the most columns too outside [`Rows`](super::Rows).
const MOST_INDICES: usize = i32::MAX as usize;

/// A tensor, and what the op's documentation calls it.
pub(super) type Named<'a> = (&'static str, &'a Tensor);

/// The arguments of one call.
pub(super) struct Signature<'a> {
    /// The op's name.
    pub op: &'static str,
    pub executor: &'a Arc<dyn Executor>,
    pub inputs: ArrayVec<Named<'a>, 12>,
    /// Inputs that are also written.
    pub caches: ArrayVec<Named<'a>, 2>,
    pub outputs: ArrayVec<(DType, Shape), MOST_OUTPUTS>,
    /// Which of the inputs an output may be, as a mask for each output.
    pub in_place: [u16; MOST_OUTPUTS],
}

impl<'a> Signature<'a> {
    pub fn new(op: &'static str, executor: &'a Arc<dyn Executor>) -> Self {
        let (inputs, caches, outputs) = Default::default();
        Self { op, executor, inputs, caches, outputs, in_place: [0; _] }
    }

    /// An input of any shape.
    pub fn rows(&mut self, (name, tensor): Named<'a>, dtypes: &[DType]) -> Result<()> {
        self.admit((name, tensor), dtypes)?;
        self.inputs.push((name, tensor));
        Ok(())
    }

    /// An input whose axes are named like `[T, H, D]`. Those in front may be left out if they are 1.
    pub fn axes<const N: usize>(
        &mut self,
        named: Named<'a>,
        dtypes: &[DType],
        axes: [&str; N],
    ) -> Result<[usize; N]> {
        self.rows(named, dtypes)?;
        self.sizes(named, axes)
    }

    /// An input whose type and shape follow from the others'.
    pub fn exactly(&mut self, named: Named<'a>, dtype: DType, shape: &[usize]) -> Result<()> {
        self.rows(named, &[dtype])?;
        self.expect_shape(named, shape)
    }

    /// A dense input of u32.
    pub fn indices<const N: usize>(
        &mut self,
        named: Named<'a>,
        axes: [&str; N],
    ) -> Result<[usize; N]> {
        let (name, tensor) = named;
        ensure!(tensor.layout().is_dense(), self.op, "{name} must be dense, not {tensor:?}");
        self.axes(named, &[DType::U32], axes)
    }

    /// A cache that the op writes to. Returns its pages, heads, slots and head size.
    pub fn cache(&mut self, named: Named<'a>, dtypes: &[DType]) -> Result<[usize; 4]> {
        self.admit(named, dtypes)?;
        self.caches.push(named);
        self.sizes(named, ["B", "H", "S", "D"])
    }

    pub fn output(&mut self, dtype: DType, shape: &[usize]) -> Result<()> {
        self.outputs.push((dtype, Shape::new(shape)?));
        Ok(())
    }

    /// An output that may be the very same elements as any of the latest `inputs` inputs.
    pub fn output_over(&mut self, inputs: usize, dtype: DType, shape: &[usize]) -> Result<()> {
        self.in_place[self.outputs.len()] =
            !0 << (self.inputs.len() - inputs) & !(!0 << self.inputs.len());
        self.output(dtype, shape)
    }

    pub fn expect_shape(&self, (name, tensor): Named, shape: &[usize]) -> Result<()> {
        let fits = tensor.shape().padded() == Shape::new(shape)?.padded();
        ensure!(fits, self.op, "{name} must be {shape:?}, not {:?}", tensor.shape());
        Ok(())
    }

    /// Checks a tensor's device, type and number of rows.
    pub fn admit(&self, (name, tensor): Named, dtypes: &[DType]) -> Result<()> {
        let (op, dtype) = (self.op, tensor.dtype());
        ensure!(tensor.belongs_to(self.executor), op, "{name} must be on this device, not another");
        let names = || dtypes.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
        ensure!(dtypes.contains(&dtype), op, "{name} must be {}, not {dtype}", names());
        ensure!(tensor.shape().rows() <= MOST_INDICES, op, "{name} must have under 2³¹ rows");
        Ok(())
    }

    fn sizes<const N: usize>(&self, (name, tensor): Named, axes: [&str; N]) -> Result<[usize; N]> {
        let (op, shape) = (self.op, tensor.shape());
        let padded = shape.padded();
        let fits = padded[..4 - N].iter().all(|&size| size == 1);
        ensure!(fits, op, "{name} must be [{}], not {shape:?}", axes.join(", "));
        ensure!(
            padded.iter().all(|&size| size <= MOST_INDICES),
            op,
            "{name}'s axes must be shorter than 2³¹"
        );
        Ok(std::array::from_fn(|axis| padded[4 - N + axis]))
    }

    /// Checks that the op's writes, to `outputs` and to its caches, disturb nothing that it uses.
    pub fn check_writes(&self, outputs: &[Tensor]) -> Result<()> {
        let op = self.op;
        let names = if outputs.len() == 1 { ["the output"; 2] } else { ["output 1", "output 2"] };
        let written: ArrayVec<Named, 4> =
            names.into_iter().zip(outputs).chain(self.caches.clone()).collect();
        for (index, &(name, tensor)) in written.iter().enumerate() {
            let mut in_place = 0;
            if let Some(&(dtype, shape)) = self.outputs.get(index) {
                self.admit((name, tensor), &[dtype])?;
                self.expect_shape((name, tensor), &shape)?;
                in_place = self.in_place[index];
            }
            ensure!(tensor.layout().is_nested(), op, "{name} must not overlap itself: {tensor:?}");
            for (number, (other, input)) in self.inputs.iter().chain(&written[..index]).enumerate()
            {
                let may_be = in_place >> number & 1 != 0;
                let allowed = !tensor.may_overlap(input) || may_be && tensor.coincides_with(input);
                let unless = if may_be { ", unless it is the very same view" } else { "" };
                ensure!(allowed, op, "{name} must not overlap {other}{unless}");
            }
        }
        Ok(())
    }
}
