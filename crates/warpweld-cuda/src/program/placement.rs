//! Which weights become one matrix, and where each matrix lies on the device.

use std::collections::BTreeMap;

use warpweld_core::plan::{Expert, Experts, Linear, Step};
use warpweld_core::{Error, Plan, Progress, Result, Weight, Weights};

use crate::runtime::{Buffer, Gpu};
use crate::weights::layout::CHUNK_COLUMNS;
use crate::weights::{Matrix, Packer, packed_bytes};

/// The names of weights of one type and width, which are packed one below the other as one matrix.
pub type Stack<'a> = Vec<&'a str>;

/// The matrices of a step that is one product.
pub fn linears(step: &Step) -> Vec<&Linear> {
    match step {
        Step::Qkv { parts, .. } => parts.iter().collect(),
        Step::GateUp { gate, up, .. } => [gate].into_iter().chain(up).collect(),
        Step::AddProjection { linear, .. } | Step::Logits { output: linear, .. } => vec![linear],
        Step::Embed { .. } | Step::Attention(_) | Step::DeltaNet(_) | Step::Experts(_) => vec![],
    }
}

/// The experts of each bank. The shared one goes first, while the others' weights are on their way.
pub fn banks(step: &Experts) -> impl Iterator<Item = &[Expert]> {
    [step.shared.as_slice(), &step.routed].into_iter().filter(|bank| !bank.is_empty())
}

/// A bank's gates, ups and downs.
pub fn bank_stacks(bank: &[Expert]) -> [Stack<'_>; 3] {
    let names = bank.iter().map(|Expert { gate, up, down }| [gate, up, down]);
    [0, 1, 2].map(|part| names.clone().map(|names| names[part].as_str()).collect())
}

/// A step's matrices. Neighbours of one type among q, k and v become one.
pub fn stacks<'a>(step: &'a Step, weights: &Weights) -> Vec<Stack<'a>> {
    let names: Vec<_> = linears(step).iter().map(|linear| linear.weight.as_str()).collect();
    match step {
        Step::Embed { table, positions, .. } => {
            [table].into_iter().chain(positions).map(|name| vec![name.as_str()]).collect()
        }
        Step::Qkv { .. } => {
            let ty = |name: &str| weights[name].ty().carrier();
            names.chunk_by(|a, b| ty(a) == ty(b)).map(Vec::from).collect()
        }
        Step::Experts(step) => {
            let router = vec![step.router.as_str()];
            [router].into_iter().chain(banks(step).flat_map(bank_stacks)).collect()
        }
        _ => names.into_iter().map(|name| vec![name]).collect(),
    }
}

/// Where each stack lies in the one allocation that holds them all.
pub struct Placement<'a> {
    weights: &'a Weights,
    offsets: BTreeMap<Stack<'a>, usize>,
    bytes: usize,
}

impl<'a> Placement<'a> {
    /// Fails if a matrix has a shape that the kernels cannot take.
    pub fn new(plan: &'a Plan, weights: &'a Weights) -> Result<Self> {
        let (mut offsets, mut bytes) = (BTreeMap::new(), 0);
        for stack in plan.steps.iter().flat_map(|step| stacks(step, weights)) {
            let (name, columns) = (stack[0], weights[stack[0]].columns());
            if !columns.is_multiple_of(CHUNK_COLUMNS) {
                return Err(Error::Unsupported(format!(
                    "a GPU takes rows of a multiple of {CHUNK_COLUMNS} values, and those of `{name}` \
                     have {columns}; try --device cpu"
                )));
            }
            offsets.entry(stack).or_insert_with_key(|stack| {
                let start = bytes;
                bytes += stack.iter().map(|&name| packed_bytes(&weights[name])).sum::<usize>();
                bytes = bytes.next_multiple_of(256);
                start
            });
        }
        Ok(Self { weights, offsets, bytes })
    }

    fn matrices(&self) -> impl Iterator<Item = &'a Weight> + Clone {
        self.offsets.keys().flatten().map(|&name| &self.weights[name])
    }

    /// The device memory that loading the weights takes at its peak.
    pub fn peak_bytes(&self) -> usize {
        self.bytes + Packer::bytes(self.matrices())
    }

    /// Uploads and packs the weights. Returns their memory, and each stack's handle.
    pub fn load(
        &self,
        gpu: &Gpu,
        progress: Progress,
    ) -> Result<(Buffer<u8>, BTreeMap<Stack<'a>, Matrix>)> {
        let (tiles, mut packer) = (gpu.allocate(self.bytes)?, Packer::new(gpu, self.matrices())?);
        let pack = |(names, &offset): (&Stack<'a>, &usize)| {
            let stack: Vec<_> = names.iter().map(|&name| &self.weights[name]).collect();
            Ok((names.clone(), packer.pack(&stack, tiles.address() + offset, progress)?))
        };
        let matrices = self.offsets.iter().map(pack).collect::<Result<_>>()?;
        gpu.synchronize()?;
        Ok((tiles, matrices))
    }
}
