//! `warpweld ops bench`.

use anyhow::Result;
use warpweld::DeviceKind;
use warpweld::ops::DType;
use warpweld::ops::suite::Timing;

use super::Selection;
use crate::console::{self, say};
use crate::device::DeviceArgs;

/// Away from a GPU, the first size of each usual shape is cut to this.
const MOST_HOST_ROWS: usize = 128;

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    selection: Selection,
    /// Shapes of your own, such as 4096x1024,8x1024. A wrong one is answered with the op's axes
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = sizes, requires = "only")]
    shape: Vec<Vec<usize>>,
    /// The type of the data [default: bf16, for the ops that take it]
    #[arg(long)]
    dtype: Option<DType>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(serde::Serialize)]
struct Row {
    op: &'static str,
    dtype: &'static str,
    shape: Vec<usize>,
    microseconds: f64,
    bytes_per_second: f64,
}

fn sizes(text: &str) -> Result<Vec<usize>, std::num::ParseIntError> {
    text.split(['x', 'X']).map(str::parse).collect()
}

impl Bench {
    pub fn execute(self) -> Result<()> {
        let (device, mut rows) = (self.device.open()?, Vec::new());
        let most_rows =
            if matches!(device.kind(), DeviceKind::Cuda(_)) { usize::MAX } else { MOST_HOST_ROWS };
        for entry in self.selection.entries() {
            let usual =
                if entry.dtypes.contains(&DType::BF16) { DType::BF16 } else { entry.dtypes[0] };
            let dtype = self.dtype.unwrap_or(usual);
            if self.selection.only.is_empty() && !entry.dtypes.contains(&dtype) {
                continue;
            }
            let mut shapes = self.shape.clone();
            if shapes.is_empty() {
                shapes.extend(
                    entry
                        .timed
                        .iter()
                        .map(|sizes| [&[sizes[0].min(most_rows)], &sizes[1..]].concat()),
                );
                shapes.dedup();
            }
            for shape in shapes {
                let Timing { seconds, bytes } = entry.time(&device, dtype, &shape)?;
                let (microseconds, bytes_per_second) = (seconds * 1e6, bytes as f64 / seconds);
                if !self.json {
                    let sizes = shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
                    say!(
                        "{:24} {dtype:5} {sizes:>20} {microseconds:10.2} µs {:8.1} GB/s",
                        entry.name,
                        bytes_per_second / 1e9
                    )?;
                }
                rows.push(Row {
                    op: entry.name,
                    dtype: dtype.name(),
                    shape,
                    microseconds,
                    bytes_per_second,
                });
            }
        }
        if self.json { console::write_json(&rows) } else { Ok(()) }
    }
}
