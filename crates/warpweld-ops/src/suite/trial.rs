//! Makes up the tensors and the options of one case, and remembers what it made.

use std::sync::{Arc, LazyLock};

use warpweld_core::ensure;
use warpweld_core::op::Call;
use warpweld_core::synthetic::Random;

use super::Entry;
use crate::{DType, Device, Layout, Matrix, Pending, Result, Shape, Tensor, Weight, WeightType};

/// The elements on each side of a checked tensor, and what they and its gaps hold.
const GUARD: usize = 32;
const GUARD_VALUE: f64 = 77.0;
/// The most elements in one tensor of a case.
const MOST_VALUES: usize = 1 << 33;

/// Timed tensors repeat these, which is far quicker than drawing billions.
static PATTERN: LazyLock<Vec<f64>> =
    LazyLock::new(|| Random::new(0).values(1_000_003, 1.0).into_iter().map(f64::from).collect());

/// How a case's tensors lie in their allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spacing {
    /// Densely, and aligned.
    Dense,
    /// Densely, at an odd offset.
    Shifted,
    /// With this many elements after each row, and after each run of rows.
    Padded(usize),
    /// With every other element unused.
    Spread,
}

/// One way to call an op.
#[derive(Clone, Debug)]
pub struct Case {
    /// The type of its data.
    pub dtype: DType,
    /// A size for each of its [`axes`](Entry::axes).
    pub sizes: Vec<usize>,
    /// Picks its options, and seeds its data. Number 0 has the usual options.
    pub variant: usize,
    /// How its tensors lie.
    pub spacing: Spacing,
}

/// A case while it is built, and then its calls.
pub struct Trial<'a> {
    pub device: &'a Device,
    pub case: &'a Case,
    /// Whether it is built to be timed, and so with no guards and no poison.
    pub timed: bool,
    random: Random,
    pub inputs: Vec<(&'static str, Tensor)>,
    pub weights: Vec<(&'static str, Weight)>,
    pub options: Vec<(&'static str, f64)>,
    pub allocations: Vec<Tensor>,
    /// Positions on the device, all of which may be lowered by one.
    pub positions: Vec<Tensor>,
    /// What the next call's outputs are, in place of new tensors.
    pub in_place: Vec<Tensor>,
    /// The bound on its errors, if it is not that of each output's type.
    pub bound: Option<f64>,
    /// The bytes that its calls must move.
    pub bytes: usize,
    pub calls: Vec<Arc<Call>>,
}

impl Entry {
    pub(super) fn trial<'a>(
        &self,
        device: &'a Device,
        case: &'a Case,
        timed: bool,
    ) -> Result<Trial<'a>> {
        let Self { name, axes, .. } = *self;
        ensure!(self.dtypes.contains(&case.dtype), name, "it is not tried in {}", case.dtype);
        let fits = case.sizes.len() == axes.len()
            && case.sizes.iter().all(|size| (1..1 << 31).contains(size));
        ensure!(fits, name, "its shape is {}, each from 1 to 2³¹", axes.join(" x "));
        let (inputs, weights, options, allocations, positions, in_place, bound, bytes, calls) =
            Default::default();
        let random = Random::new(case.variant as u64);
        let mut trial = Trial {
            device,
            case,
            timed,
            random,
            inputs,
            weights,
            options,
            allocations,
            positions,
            in_place,
            bound,
            bytes,
            calls,
        };
        (self.build)(&mut trial).map(|()| trial)
    }
}

impl Trial<'_> {
    pub fn sizes<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.case.sizes[axis])
    }

    /// One of `choices`, by the case's variant.
    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.case.variant % choices.len()]
    }

    /// Picks a number, and remembers it.
    pub fn option<T: Copy + Into<f64>>(&mut self, name: &'static str, choices: &[T]) -> T {
        self.options.push((name, self.pick(choices).into()));
        self.pick(choices)
    }

    /// Random values with an RMS of one, in the case's type.
    pub fn input(&mut self, name: &'static str, shape: &[usize]) -> Result<Tensor> {
        self.shaped(name, self.case.dtype, shape, |_, value| value)
    }

    /// `value` makes each element of its place in row-major order and of such a random number.
    pub fn shaped(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
        value: impl Fn(usize, f64) -> f64,
    ) -> Result<Tensor> {
        let tensor = self.place(dtype, Shape::new(shape)?, self.case.spacing)?;
        let count = tensor.shape().count();
        if self.timed && count > PATTERN.len() {
            let (flat, run) = (tensor.reshape(&[count])?, PATTERN.len());
            let values: Vec<_> =
                PATTERN.iter().enumerate().map(|(at, &random)| value(at, random)).collect();
            flat.narrow(0, 0..run)?.write_f64(&values)?;
            for done in (0..).map(|doublings| run << doublings).take_while(|&done| done < count) {
                let more = done.min(count - done);
                self.device
                    .copy(&flat.narrow(0, 0..more)?, dtype)
                    .write_to(&flat.narrow(0, done..done + more)?)?;
            }
        } else {
            let values = self.random.values(count, 1.0).into_iter().enumerate();
            tensor.write_f64(
                &values.map(|(at, random)| value(at, random.into())).collect::<Vec<_>>(),
            )?;
        }
        self.inputs.push((name, tensor.clone()));
        Ok(tensor)
    }

    /// A dense tensor of u32.
    pub fn indices(
        &mut self,
        name: &'static str,
        shape: &[usize],
        values: impl IntoIterator<Item = usize>,
    ) -> Result<Tensor> {
        let tensor = self.place(DType::U32, Shape::new(shape)?, Spacing::Dense)?;
        tensor.write(&values.into_iter().map(|value| value as u32).collect::<Vec<_>>())?;
        self.inputs.push((name, tensor.clone()));
        Ok(tensor)
    }

    /// Random weights that keep the size of their input, in one pool.
    pub fn matrices<const N: usize>(
        &mut self,
        parts: [(&'static str, WeightType); N],
        [rows, columns]: [usize; 2],
    ) -> Result<[Matrix; N]> {
        ensure!(
            rows * columns <= MOST_VALUES,
            "ops",
            "weights of [{rows}, {columns}] are too large"
        );
        for (_, ty) in parts {
            Weight::new(ty, 0, columns, Default::default())?;
        }
        let weights = parts.map(|(_, ty)| self.random.matrix(ty, rows, columns));
        self.bytes += weights.iter().map(|weight| weight.bytes().len()).sum::<usize>();
        let packed = Matrix::pack(&self.device.session.executor, &weights, !self.timed)?;
        self.weights
            .extend(parts.into_iter().map(|(name, _)| name).zip(weights).filter(|_| !self.timed));
        Ok(std::array::from_fn(|index| packed[index].clone()))
    }

    /// In every third variant, has the next call write over these inputs.
    pub fn sometimes_over(&mut self, inputs: &[&Tensor]) {
        if self.pick(&[false, false, true]) {
            self.in_place = inputs.iter().rev().copied().cloned().collect();
        }
    }

    /// Gives a call its outputs, which start as NaN, and keeps it.
    pub fn call<const N: usize>(&mut self, pending: Pending<N>) -> Result<()> {
        let call = pending.bind(|dtype, shape| {
            if let Some(input) = self.in_place.pop() {
                return Ok(input);
            }
            let output = self.place(dtype, shape, self.case.spacing)?;
            if !self.timed {
                output.write_f64(&vec![f64::NAN; shape.count()])?;
            }
            Ok(output)
        })?;
        self.calls.push(Arc::new(call));
        Ok(())
    }

    fn place(&mut self, dtype: DType, shape: Shape, spacing: Spacing) -> Result<Tensor> {
        ensure!(shape.count() <= MOST_VALUES, "ops", "a tensor of {shape:?} is too large");
        self.bytes += shape.count() * dtype.bytes();
        if self.timed {
            return self.device.zeros(dtype, &shape);
        }
        let (mut strides, mut span) =
            (Layout::dense(shape).strides, if spacing == Spacing::Spread { 2 } else { 1 });
        for (stride, size) in strides.iter_mut().zip(shape.padded()).rev() {
            (*stride, span) =
                (span, span * size + if let Spacing::Padded(gap) = spacing { gap } else { 0 });
        }
        let allocation = self.device.zeros(dtype, &[span + 2 * GUARD])?;
        allocation.write_f64(&vec![GUARD_VALUE; span + 2 * GUARD])?;
        self.allocations.push(allocation.clone());
        allocation.view(
            GUARD - usize::from(spacing == Spacing::Shifted),
            &shape,
            &strides[4 - shape.len()..],
        )
    }
}
