//! A device's tensors, and the way that its checked calls take.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use warpweld_core::op::{Call, Executor};
use warpweld_core::{ensure, reference};
use warpweld_cuda::runtime::Gpu;

use crate::cudarc::driver::CudaStream;
use crate::ops::Frequencies;
use crate::suite::Entry;
use crate::{DType, Device, Element, Error, Matrix, Result, Shape, Tensor};

/// The calls recorded so far, until the recording ends.
pub type Recording = Mutex<Option<Vec<Call>>>;

/// What the stand-alone ops keep of a device.
#[derive(Clone)]
pub struct Session {
    pub executor: Arc<dyn Executor>,
    pub gpu: Option<Gpu>,
    /// The stream, if it is a caller's.
    pub stream: Option<Arc<CudaStream>>,
    pub weights: Arc<Mutex<HashMap<String, Matrix>>>,
    pub frequencies: Arc<Frequencies>,
    /// The ops that the reference runs.
    pub routed: Arc<[&'static str]>,
    /// Where calls go instead of running, in the device that [`Device::record`] lends.
    pub recording: Option<Arc<Recording>>,
}

/// Every lock here guards a collection that a panic leaves whole.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    pub fn new(executor: Arc<dyn Executor>, gpu: Option<Gpu>) -> Self {
        let (stream, weights, frequencies, routed, recording) = Default::default();
        Self { executor, gpu, stream, weights, frequencies, routed, recording }
    }

    /// Runs or records a call that was checked for this executor.
    pub fn submit(&self, call: Call) -> Result<()> {
        let Some(recording) = &self.recording else { return self.run(&call) };
        let mut recording = lock(recording);
        let ended = || Error::invalid(call.name(), "this device's recording has ended");
        let calls = recording.as_mut().ok_or_else(ended)?;
        calls.extend(Some(call).filter(Call::has_work));
        Ok(())
    }

    /// Runs a call that was checked for this executor.
    pub fn run(&self, call: &Call) -> Result<()> {
        match call.has_work() {
            false => Ok(()),
            true if self.routed.contains(&call.name()) => reference::execute(call),
            // SAFETY: every call in this crate is checked for the executor of its session.
            true => unsafe { self.executor.run(call) },
        }
    }
}

/// # Tensors and the queue
impl Device {
    /// A tensor that holds a copy of `values`, in row-major order.
    pub fn tensor<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        let (shape, count) = (Shape::new(shape)?, values.len());
        ensure!(count == shape.count(), "tensor", "{count} values are not {shape:?}");
        let tensor = Tensor::allocate(&self.session.executor, T::DTYPE, shape, false)?;
        tensor.write(values).map(|()| tensor)
    }

    /// A tensor of zeros.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::allocate(&self.session.executor, dtype, Shape::new(shape)?, true)
    }

    /// Waits for queued ops, and reports their faults.
    pub fn synchronize(&self) -> Result<()> {
        self.session.executor.synchronize()
    }

    /// This device, with the named ops run by the plain f64 reference on the host. That tells which
    /// op a difference comes from. Upload the weights of such ops through the result.
    ///
    /// ```
    /// # let device = warpweld_ops::Device::auto()?;
    /// let doubting = device.with_reference(&["silu"])?;
    /// assert_eq!(doubting.silu(&[0.0f32]).to_vec::<f32>()?, [0.0]);
    /// # Ok::<(), warpweld_ops::Error>(())
    /// ```
    pub fn with_reference(&self, ops: &[&str]) -> Result<Self> {
        let mut device = self.clone();
        device.session.routed =
            ops.iter().map(|name| Ok(Entry::named(name)?.name)).collect::<Result<_>>()?;
        Ok(device)
    }
}
