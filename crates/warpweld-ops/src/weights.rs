//! Weights that stay on the device, under names.

use crate::session::lock;
use crate::{Device, Error, Matrix, Result, Weight};

/// A `&Matrix`, or the name that one was uploaded under.
pub trait AsMatrix {
    /// The matrix, for a call of `op`.
    #[doc(hidden)]
    fn find(self, op: &'static str, device: &Device) -> Result<Matrix>;
}

impl AsMatrix for &Matrix {
    fn find(self, _: &'static str, _: &Device) -> Result<Matrix> {
        Ok(self.clone())
    }
}

impl AsMatrix for &str {
    fn find(self, op: &'static str, device: &Device) -> Result<Matrix> {
        let found = lock(&device.session.weights).get(self).cloned();
        found.ok_or_else(|| Error::invalid(op, format!("no weights are named {self:?}")))
    }
}

/// # Weights
impl Device {
    /// Packs a matrix for this device. Projections take the result or its name, which replaces any
    /// earlier matrix's.
    ///
    /// ```
    /// # use warpweld_ops::*;
    /// # let device = Device::auto()?;
    /// let weight = Weight::dense(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], 3, 2)?;
    /// // These weights are [K, N].
    /// let matrix = device.upload_matrix("proj", &weight.transposed()?)?;
    /// assert_eq!((matrix.rows(), matrix.columns()), (2, 3));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload_matrix(&self, name: &str, weight: &Weight) -> Result<Matrix> {
        Ok(self.upload_matrices([(name, weight)])?.remove(0))
    }

    /// Packs several matrices into one allocation, which is freed with the last of them.
    pub fn upload_matrices<'a>(
        &self,
        weights: impl IntoIterator<Item = (impl Into<String>, &'a Weight)>,
    ) -> Result<Vec<Matrix>> {
        let (names, weights): (Vec<String>, Vec<Weight>) =
            weights.into_iter().map(|(name, weight)| (name.into(), weight.clone())).unzip();
        let matrices =
            Matrix::pack(&self.session.executor, &weights, !self.session.routed.is_empty())?;
        lock(&self.session.weights).extend(names.into_iter().zip(matrices.iter().cloned()));
        Ok(matrices)
    }

    /// Forgets a name. Its matrix is freed once no handle and no graph has it either.
    pub fn remove_matrix(&self, name: &str) -> Option<Matrix> {
        lock(&self.session.weights).remove(name)
    }
}
