//! A model's tensors, whichever format they came from.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use warpweld_core::{Weight, WeightType};

use crate::{Error, Result};

/// A tensor in a mapped file. It can be described even if its type cannot be run.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) type_name: String,
    pub(crate) weight_type: Option<WeightType>,
    pub(crate) bytes: Bytes,
}

impl Tensor {
    /// The name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dimensions, outermost first as in PyTorch: a matrix is `[rows, columns]`.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values.
    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// The format's name for the type, such as `Q4_K` or `IQ2_XXS`, or its number if it has none.
    pub fn type_name(&self) -> &str {
        &self.type_name
    }

    /// The type, if it is supported.
    pub fn weight_type(&self) -> Option<WeightType> {
        self.weight_type
    }

    /// The size in the file; 0 for a type that ggml is not known to have.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The tensor as rows of its innermost dimension, sharing the file's memory.
    pub fn weight(&self) -> Result<Weight> {
        let error = |problem| Error::Tensor { name: self.name.clone(), problem };
        let ty = self.weight_type.ok_or_else(|| {
            let supported = WeightType::IN_FILES.map(|ty| ty.to_string()).join(", ");
            error(format!("has the unsupported type {} (supported: {supported})", self.type_name))
        })?;
        let (&columns, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().product();
        Weight::new(ty, rows, columns, self.bytes.clone())
            .map_err(|cause| error(format!("is malformed: {cause}")))
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {:?}", self.name, self.type_name, self.shape)
    }
}

/// All the tensors of a model, across its shards.
#[derive(Debug, Clone, Default)]
pub struct Tensors(BTreeMap<String, Tensor>);

impl Tensors {
    /// The tensors in the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Tensor> {
        self.0.values()
    }

    /// The tensor called `name`, if there is one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// The weight called `name`. The error names a missing tensor or an unsupported type.
    pub fn weight(&self, name: &str) -> Result<Weight> {
        let missing = || Error::Tensor { name: name.into(), problem: "is missing".into() };
        self.get(name).ok_or_else(missing)?.weight()
    }

    /// Adds a tensor found in the file at `path`.
    pub(crate) fn insert(&mut self, path: &Path, tensor: Tensor) -> Result<()> {
        match self.0.insert(tensor.name.clone(), tensor) {
            Some(first) => Err(Error::file(path, format!("tensor {:?} appears twice", first.name))),
            None => Ok(()),
        }
    }
}
