//! `warpweld ops cases`, which lets another library check the reference itself.

use anyhow::Result;
use serde_json::{Map, json};
use warpweld::ops::DType;
use warpweld::{Device, DeviceKind, DeviceOptions};

use super::Selection;
use crate::console;

/// Larger cases say nothing more about a formula.
const MOST_VALUES: usize = 200_000;

#[derive(clap::Args)]
pub struct Cases {
    #[command(flatten)]
    selection: Selection,
}

impl Cases {
    pub fn execute(self) -> Result<()> {
        let device = Device::open(DeviceKind::Cpu, DeviceOptions::default())?;
        for entry in self.selection.entries() {
            let dtype =
                if entry.dtypes.contains(&DType::F32) { DType::F32 } else { entry.dtypes[0] };
            for case in entry.cases(dtype) {
                let record = entry.record(&device, &case)?;
                if record.inputs.iter().any(|(.., values)| values.len() > MOST_VALUES) {
                    continue;
                }
                let input = |(name, shape, values): (&str, _, _)| {
                    (name.into(), json!({ "shape": shape, "values": values }))
                };
                let inputs: Map<_, _> = record.inputs.into_iter().map(input).collect();
                let options: Map<_, _> = record
                    .options
                    .into_iter()
                    .map(|(name, value)| (name.into(), json!(value)))
                    .collect();
                console::write_json(
                    &json!({ "op": entry.name, "inputs": inputs, "options": options, "expected": record.expected }),
                )?;
            }
        }
        Ok(())
    }
}
