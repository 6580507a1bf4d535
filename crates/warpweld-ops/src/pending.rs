//! An op that has its inputs, and the three ways to give it its outputs.

use warpweld_core::ensure;
use warpweld_core::op::{Call, Op};

use crate::{DType, Device, Element, Result, Shape, Tensor};

/// A call of an op with `OUTPUTS` outputs. Nothing happens, and no error shows, until one of its
/// methods says where they go.
#[must_use = "an op does nothing until `write_to`, `run` or `to_vec` is called"]
pub struct Pending<'a, const OUTPUTS: usize> {
    device: &'a Device,
    name: &'static str,
    op: Result<Op>,
}

impl Device {
    pub(crate) fn pending<const OUTPUTS: usize>(
        &self,
        name: &'static str,
        op: impl FnOnce() -> Result<Op>,
    ) -> Pending<'_, OUTPUTS> {
        Pending { device: self, name, op: op() }
    }
}

impl<const OUTPUTS: usize> Pending<'_, OUTPUTS> {
    /// The checked call, with the outputs that `output` gives for each type and shape.
    pub(crate) fn bind(
        self,
        mut output: impl FnMut(DType, Shape) -> Result<Tensor>,
    ) -> Result<Call> {
        let (executor, op) = (&self.device.session.executor, self.op?);
        let outputs =
            op.outputs(self.name, executor)?.into_iter().map(|(dtype, shape)| output(dtype, shape));
        Call::new(self.name, executor, op, outputs.collect::<Result<_>>()?)
    }

    fn submit(self, outputs: [&Tensor; OUTPUTS]) -> Result<()> {
        let session = &self.device.session;
        session.submit(Call::new(
            self.name,
            &session.executor,
            self.op?,
            outputs.into_iter().cloned().collect(),
        )?)
    }

    fn allocate(self) -> Result<[Tensor; OUTPUTS]> {
        let session = &self.device.session;
        let call =
            self.bind(|dtype, shape| Tensor::allocate(&session.executor, dtype, shape, false))?;
        let outputs = std::array::from_fn(|index| call.outputs()[index].clone());
        session.submit(call).map(|()| outputs)
    }

    fn for_host(self) -> Result<[Tensor; OUTPUTS]> {
        let is_direct = self.device.session.recording.is_none();
        ensure!(is_direct, self.name, "a recorded op cannot return its results to the host");
        self.allocate()
    }
}

impl Pending<'_, 0> {
    /// Queues the op.
    pub fn run(self) -> Result<()> {
        self.submit([])
    }
}

impl Pending<'_, 1> {
    /// Queues the op, to write to `output`. It allocates nothing once its kernel has been compiled.
    pub fn write_to(self, output: &Tensor) -> Result<()> {
        self.submit([output])
    }

    /// Queues the op, to write to a new tensor.
    pub fn run(self) -> Result<Tensor> {
        self.allocate().map(|[output]| output)
    }

    /// Runs the op, and waits for its result.
    pub fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        self.for_host()?[0].to_vec()
    }
}

impl Pending<'_, 2> {
    /// Queues the op, to write to `outputs`. It allocates nothing once its kernel has been compiled.
    pub fn write_to(self, outputs: [&Tensor; 2]) -> Result<()> {
        self.submit(outputs)
    }

    /// Queues the op, to write to new tensors.
    pub fn run(self) -> Result<[Tensor; 2]> {
        self.allocate()
    }

    /// Runs the op, and waits for its results.
    pub fn to_vec<A: Element, B: Element>(self) -> Result<(Vec<A>, Vec<B>)> {
        let [first, second] = self.for_host()?;
        Ok((first.to_vec()?, second.to_vec()?))
    }
}
