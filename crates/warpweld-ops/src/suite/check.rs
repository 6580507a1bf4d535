//! Holds an op to the reference.

use std::sync::Arc;

use warpweld_core::compare::worst_error;
use warpweld_core::op::Call;
use warpweld_core::reference;

use super::trial::Trial;
use super::{Case, Entry, Spacing};
use crate::{DType, Device, Error, Graph, Result, Tensor};

/// What checking an op in one type found.
#[derive(Clone, Debug)]
pub struct Report {
    /// How many cases there were.
    pub cases: usize,
    /// The worst element's error in any of them, over its magnitude plus its row's RMS.
    pub worst_error: f64,
    /// What was wrong with each case that failed.
    pub failures: Vec<String>,
}

/// A case and the reference's answer, for comparing the reference itself with another library.
#[derive(Clone, Debug)]
pub struct Record {
    /// Each input's name, shape and values. Weights are decoded.
    pub inputs: Vec<(&'static str, Vec<usize>, Vec<f64>)>,
    /// Its numbers and its options.
    pub options: Vec<(&'static str, f64)>,
    /// What the outputs, and then the caches, of its last call should hold.
    pub expected: Vec<Vec<f64>>,
}

/// The most error that an output of this type may have.
fn bound(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 2e-5,
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        DType::U32 => 0.0,
    }
}

impl Entry {
    /// The cases that [`check`](Self::check) tries.
    pub fn cases(&self, dtype: DType) -> impl Iterator<Item = Case> {
        use Spacing::*;
        let spacings =
            [Dense, Dense, Padded(8), Shifted, Dense, Spread, Padded(3)].into_iter().cycle();
        let case = move |((variant, sizes), spacing): ((_, &&[usize]), _)| Case {
            dtype,
            sizes: sizes.to_vec(),
            variant,
            spacing,
        };
        self.checked.iter().enumerate().zip(spacings).map(case)
    }

    /// Checks the op in one type.
    pub fn check(&self, device: &Device, dtype: DType) -> Report {
        let mut report =
            Report { cases: self.checked.len(), worst_error: 0.0, failures: Vec::new() };
        for case in self.cases(dtype) {
            if let Err(error) = self.check_case(device, &case, &mut report.worst_error) {
                report
                    .failures
                    .push(format!("{error} (case {}: {dtype} {:?})", case.variant, case.sizes));
            }
        }
        report
    }

    /// Checks that a case's results are within their bounds, that it writes nothing else, and that
    /// its graph gives the same bits after its positions have changed. It raises `worst_error` to
    /// the case's own.
    pub fn check_case(&self, device: &Device, case: &Case, worst_error: &mut f64) -> Result<()> {
        let trial = self.trial(device, case, false)?;
        trial.calls.iter().try_for_each(|call| trial.check(call, worst_error))
    }

    /// A case's inputs, and the reference's results.
    pub fn record(&self, device: &Device, case: &Case) -> Result<Record> {
        let trial = self.trial(device, case, false)?;
        let tensor =
            |(name, tensor): &(_, Tensor)| Ok((*name, tensor.shape().to_vec(), tensor.to_f64()?));
        let mut inputs: Vec<_> = trial.inputs.iter().map(tensor).collect::<Result<_>>()?;
        for (name, weight) in &trial.weights {
            let values = (0..weight.rows()).flat_map(|row| weight.decode_row(row));
            inputs.push((
                name,
                vec![weight.rows(), weight.columns()],
                values.map(f64::from).collect(),
            ));
        }
        let mut expected = Vec::new();
        for call in &trial.calls {
            expected = reference::evaluate(call)?;
            reference::execute(call)?;
        }
        Ok(Record { inputs, options: trial.options, expected })
    }
}

impl Trial<'_> {
    fn check(&self, call: &Arc<Call>, worst: &mut f64) -> Result<()> {
        let (session, written) = (&self.device.session, call.written());
        let graph = Graph::new(session, vec![call.clone()])?;
        let before = contents(written.iter().copied())?;
        let restore = || {
            written.iter().zip(&before).try_for_each(|(tensor, values)| tensor.write_f64(values))
        };
        let fault = |what: String| Err(Error::invalid(call.name(), what));

        let mut results = Vec::new();
        for step in 0..=self.positions.len().min(1) {
            for positions in self.positions.iter().filter(|_| step > 0) {
                positions.write(
                    &positions
                        .to_vec::<u32>()?
                        .iter()
                        .map(|position| position - 1)
                        .collect::<Vec<_>>(),
                )?;
            }
            let (expected, memory) = (reference::evaluate(call)?, contents(&self.allocations)?);
            session.run(call)?;
            results = contents(written.iter().copied())?;
            for (index, tensor) in written.iter().enumerate() {
                let mut error =
                    worst_error(&results[index], &expected[index], tensor.shape().columns());
                let kept = |at: usize| {
                    expected[index][at] != before[index][at]
                        || results[index][at] == before[index][at]
                };
                if index >= call.outputs().len() && !(0..results[index].len()).all(kept) {
                    error = f64::INFINITY;
                }
                *worst = worst.max(error);
                let bound = self.bound.unwrap_or(bound(tensor.dtype()));
                if error > bound {
                    return fault(format!(
                        "result {} is off by {error:.1e}, and {bound:e} is the most",
                        index + 1
                    ));
                }
            }
            restore()?;
            if !same(&contents(&self.allocations)?, &memory) {
                return fault("it wrote outside its outputs".into());
            }
        }
        graph.replay()?;
        if !same(&contents(written)?, &results) {
            return fault("its graph gives another result".into());
        }
        Ok(())
    }
}

fn contents<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Vec<f64>>> {
    tensors.into_iter().map(Tensor::to_f64).collect()
}

fn same(a: &[Vec<f64>], b: &[Vec<f64>]) -> bool {
    a.iter().flatten().zip(b.iter().flatten()).all(|(a, b)| a == b || a.is_nan() && b.is_nan())
}
