//! A caller's own streams, memory and kernels.

use std::sync::Arc;

use warpweld_core::ensure;
use warpweld_core::op::{Foreign, Memory, Op};
use warpweld_cuda::Cuda;
use warpweld_cuda::runtime::Gpu;

use self::kernel::{Kernel, KernelSpec};
use crate::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use crate::{Device, DeviceKind, DeviceOptions, Element, Error, Result, Shape, Tensor};

/// The language that kernels are written in. [`Device::launch`] runs one.
pub mod kernel {
    pub use warpweld_cuda::runtime::KernelSpec;
    pub use warpweld_cuda::stage::{Team, sum_lanes};
    pub use warpweld_ptx::prelude::*;
}

/// # Beside other CUDA code
impl Device {
    /// A device whose ops are queued on a caller's stream, in order with the caller's own work.
    pub fn on_stream(stream: Arc<CudaStream>, options: DeviceOptions) -> Result<Self> {
        let kind = DeviceKind::Cuda(stream.context().ordinal());
        let gpu = Gpu::on_stream(stream.clone(), options.gpu_target)?;
        let mut device = Self::on_gpu(kind, options.precise, Cuda::on(gpu));
        device.session.stream = Some(stream);
        Ok(device)
    }

    /// A tensor in a caller's slice, with no copy. The slice must have been allocated on the stream
    /// that this device was [made on](Self::on_stream).
    ///
    /// The tensor shares the `Arc`, so the memory outlives every view and graph that uses it.
    ///
    /// ```no_run
    /// use std::sync::Arc;
    /// use warpweld_ops::cudarc::driver::CudaContext;
    /// use warpweld_ops::{Device, DeviceOptions};
    ///
    /// let stream = CudaContext::new(0)?.new_stream()?;
    /// let device = Device::on_stream(stream.clone(), DeviceOptions::default())?;
    /// let slice = Arc::new(stream.clone_htod(&[1.0f32, 2.0])?);
    /// let x = device.borrow(&slice, &[2])?;
    /// device.add(&x, &x).write_to(&x)?;
    /// assert_eq!(stream.clone_dtoh(&*slice)?, [2.0, 4.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn borrow<T: Element>(&self, slice: &Arc<CudaSlice<T>>, shape: &[usize]) -> Result<Tensor> {
        let (stream, own) = (slice.stream(), self.session.stream.as_ref());
        ensure!(own == Some(stream), "borrow", "the slice must be on this device's own stream");
        let (address, _recorded_on_drop) = slice.device_ptr(stream);
        let memory = Memory { address, bytes: slice.num_bytes(), owner: Box::new(slice.clone()) };
        // SAFETY: the slice is an aligned allocation of this context. It is freed on the stream, or
        // after waiting for it, so after all that is queued there.
        unsafe { Tensor::from_memory(&self.session.executor, memory, T::DTYPE, Shape::new(shape)?) }
    }

    /// If this is the simulator, the kernels of the ops so far, whose PTX can then be read.
    pub fn simulated_kernels(&self) -> Vec<Kernel> {
        self.session.gpu.as_ref().map(Gpu::simulated_kernels).unwrap_or_default()
    }

    /// Queues `grid` blocks of a caller's own kernel, which is compiled on first use. It can be
    /// recorded like any op, and runs in the simulator too.
    ///
    /// # Safety
    /// The kernel touches no memory but that of `tensors`.
    pub unsafe fn launch<S: KernelSpec>(
        &self,
        spec: &S,
        grid: [u32; 3],
        args: &S::Args,
        tensors: &[&Tensor],
    ) -> Result<()> {
        let launch = || {
            let no_gpu = || Error::invalid("launch", "a kernel needs a GPU or the simulator");
            let launch =
                self.session.gpu.as_ref().ok_or_else(no_gpu)?.compile(spec)?.launch(grid, args);
            let tensors = tensors.iter().copied().cloned().collect();
            Ok(Op::Foreign(Foreign { launch: Box::new(launch), tensors }))
        };
        self.pending::<0>("launch", launch).run()
    }
}
