//! The op library as its users see it. Most tests run one body on the CPU and in the simulator, and
//! again on a GPU when the ignored ones are asked for.

mod assembly;
mod cases;
mod cost;
mod executor;
mod properties;
mod refusals;

use warpweld_core::synthetic::Random;
use warpweld_ops::{DType, Device, DeviceKind, DeviceOptions, Tensor};

fn open(kind: DeviceKind) -> Device {
    Device::open(kind, DeviceOptions::default()).unwrap()
}

fn random(device: &Device, dtype: DType, shape: &[usize]) -> Tensor {
    let (tensor, seed) = (device.zeros(dtype, shape).unwrap(), shape.iter().sum::<usize>());
    let values = Random::new(seed as u64).values(tensor.shape().count(), 1.0);
    tensor.write_f64(&values.into_iter().map(f64::from).collect::<Vec<_>>()).unwrap();
    tensor
}

/// Declares each function as three tests, one for each kind of device.
macro_rules! on_devices {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use warpweld_ops::{Device, DeviceKind, Result};

            #[allow(unused_imports)]
            use super::*;

            fn body($device: &Device) -> Result<()> {
                $body;
                Ok(())
            }

            #[test]
            fn on_the_cpu() {
                body(&crate::open(DeviceKind::Cpu)).unwrap();
            }

            #[test]
            fn in_the_simulator() {
                body(&crate::open(DeviceKind::Sim)).unwrap();
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_a_gpu() {
                body(&crate::open(DeviceKind::Cuda(0))).unwrap();
            }
        }
    )*};
}
use on_devices;
