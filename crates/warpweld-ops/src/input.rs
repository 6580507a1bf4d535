//! What an op takes where it takes a tensor.

use crate::{Device, Element, Result, Tensor};

/// A `&Tensor`, or values on the host, which are uploaded for the call: a slice, an array or a
/// vector as one row, or any of these paired with a shape, as in `(&values, [2, 64])`.
pub trait Input {
    /// Whether the values are on the host.
    #[doc(hidden)]
    const ON_HOST: bool = true;

    /// The values as a tensor.
    #[doc(hidden)]
    fn on(self, device: &Device) -> Result<Tensor>;
}

impl Input for &Tensor {
    const ON_HOST: bool = false;

    fn on(self, _: &Device) -> Result<Tensor> {
        Ok(self.clone())
    }
}

macro_rules! host_inputs {
    ($($values:ty $(where $length:ident)?),*) => {$(
        impl<T: Element $(, const $length: usize)?> Input for &$values {
            fn on(self, device: &Device) -> Result<Tensor> {
                device.tensor(self, &[self.len()])
            }
        }
    )*};
}
host_inputs!([T], Vec<T>, [T; N] where N);

impl<I: Input, const RANK: usize> Input for (I, [usize; RANK]) {
    const ON_HOST: bool = I::ON_HOST;

    fn on(self, device: &Device) -> Result<Tensor> {
        self.0.on(device)?.reshape(&self.1)
    }
}
