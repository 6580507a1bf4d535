//! An op with its outputs, checked.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::signature::Signature;
use super::{
    Attention, Compaction, DType, Executor, Lookup, Opaque, Projection, Rotation, Rows, Shape,
    Tensor, mhc,
};
use crate::{Result, ensure};

/// The most outputs that an op has, besides its caches.
pub const MOST_OUTPUTS: usize = 2;

/// An operation and its inputs.
// Boxing the larger ones would put an allocation in every call.
#[allow(clippy::large_enum_variant, missing_docs)]
pub enum Op {
    Rows(Rows),
    Rotation(Rotation),
    Compaction(Compaction),
    Attention(Attention),
    Projection(Projection),
    Lookup(Lookup),
    Partials(mhc::Partials),
    Coefficients(mhc::Coefficients),
    Sinkhorn(mhc::Sinkhorn),
    Mixing(mhc::Mixing),
    Foreign(Foreign),
}

/// A launch of a caller's own kernel.
pub struct Foreign {
    /// The launch, as its back end describes it.
    pub launch: Opaque,
    /// The tensors that it uses.
    pub tensors: Vec<Tensor>,
}

impl Op {
    /// Checks the inputs, and gives the type and the shape of each output.
    pub fn outputs(
        &self,
        name: &'static str,
        executor: &Arc<dyn Executor>,
    ) -> Result<ArrayVec<(DType, Shape), MOST_OUTPUTS>> {
        Ok(self.signature(name, executor)?.outputs)
    }

    fn signature<'a>(
        &'a self,
        name: &'static str,
        executor: &'a Arc<dyn Executor>,
    ) -> Result<Signature<'a>> {
        let mut signature = Signature::new(name, executor);
        match self {
            Self::Rows(op) => op.check(&mut signature),
            Self::Rotation(op) => op.check(&mut signature),
            Self::Compaction(op) => op.check(&mut signature),
            Self::Attention(op) => op.check(&mut signature),
            Self::Projection(op) => op.check(&mut signature),
            Self::Lookup(op) => op.check(&mut signature),
            Self::Partials(op) => op.check(&mut signature),
            Self::Coefficients(op) => op.check(&mut signature),
            Self::Sinkhorn(op) => op.check(&mut signature),
            Self::Mixing(op) => op.check(&mut signature),
            Self::Foreign(op) => op
                .tensors
                .iter()
                .try_for_each(|t| signature.admit(("each tensor", t), &[t.dtype()])),
        }?;
        Ok(signature)
    }
}

/// An op whose tensors are all on one device, have the types and shapes that it needs, and overlap
/// only where it allows. It keeps them alive.
pub struct Call {
    name: &'static str,
    op: Op,
    outputs: ArrayVec<Tensor, MOST_OUTPUTS>,
    has_work: bool,
}

impl Call {
    /// Checks `op` and `outputs` for `executor`. Errors begin with `name`.
    pub fn new(
        name: &'static str,
        executor: &Arc<dyn Executor>,
        op: Op,
        outputs: ArrayVec<Tensor, MOST_OUTPUTS>,
    ) -> Result<Self> {
        let signature = op.signature(name, executor)?;
        let (expected, found) = (signature.outputs.len(), outputs.len());
        ensure!(expected == found, name, "it has {expected} outputs, not {found}");
        signature.check_writes(&outputs)?;
        let is_empty = |tensor: &Tensor| tensor.shape().count() == 0;
        let has_work = matches!(op, Op::Foreign(_))
            || !outputs.iter().chain(signature.caches.iter().map(|cache| cache.1)).all(is_empty);
        drop(signature);
        Ok(Self { name, op, outputs, has_work })
    }

    /// The op's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The op and its inputs.
    pub fn op(&self) -> &Op {
        &self.op
    }

    /// Where its results go.
    pub fn outputs(&self) -> &[Tensor] {
        &self.outputs
    }

    /// Its outputs, then its caches.
    pub fn written(&self) -> Vec<&Tensor> {
        let caches = match &self.op {
            Op::Rotation(op) => op.parts.iter().filter_map(|part| part.cache.as_ref()).collect(),
            Op::Compaction(op) => op.caches.iter().collect(),
            _ => Vec::new(),
        };
        self.outputs.iter().chain(caches).collect()
    }

    /// Whether there is any element that it could write.
    pub fn has_work(&self) -> bool {
        self.has_work
    }
}
