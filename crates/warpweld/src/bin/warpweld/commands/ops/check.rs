//! `warpweld ops check`.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, bail};
use warpweld::DeviceKind;
use warpweld::ops::suite::Report;

use super::Selection;
use crate::console::{self, note, say};
use crate::device::DeviceArgs;

/// The most threads that compile and check a GPU's kernels at once.
const MOST_THREADS: usize = 8;

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    selection: Selection,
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
    cases: usize,
    /// It is `null` if a result was NaN.
    worst_error: f64,
    ok: bool,
}

impl Check {
    pub fn execute(self) -> Result<()> {
        let (mut rows, mut failures) = (Vec::new(), Vec::new());
        for (op, dtype, report) in self.reports()? {
            let Report { cases, worst_error, .. } = report;
            rows.push(Row { op, dtype, cases, worst_error, ok: report.failures.is_empty() });
            failures.extend(report.failures);
        }
        if self.json {
            console::write_json(&rows)?;
        } else {
            say!("{:24} {:5} {:>5} {:>11}", "op", "dtype", "cases", "worst error")?;
            for Row { op, dtype, cases, worst_error, ok } in &rows {
                say!(
                    "{op:24} {dtype:5} {cases:5} {worst_error:11.1e} {}",
                    if *ok { "ok" } else { "FAILED" }
                )?;
            }
        }
        failures.iter().for_each(|failure| note!("{failure}"));
        let cases: usize = rows.iter().map(|row| row.cases).sum();
        if !failures.is_empty() {
            bail!("{} of {cases} cases failed; please report the lines above", failures.len());
        }
        note!("all {cases} cases passed");
        Ok(())
    }

    fn reports(&self) -> Result<Vec<(&'static str, &'static str, Report)>> {
        // Compiling takes most of a GPU's time, so several threads do that, each with its own queue.
        let mut devices = vec![self.device.open()?];
        let (device, cores) = (
            devices[0].kind(),
            self.device.threads.or_else(|| thread::available_parallelism().ok()),
        );
        if device != DeviceKind::Cpu {
            for _ in 1..cores.map_or(1, NonZeroUsize::get).min(MOST_THREADS) {
                devices.push(DeviceArgs { device, ..self.device }.open()?);
            }
        }
        let entries = self.selection.entries();
        let jobs: Vec<_> = entries
            .iter()
            .flat_map(|entry| entry.dtypes.iter().map(move |&dtype| (entry, dtype)))
            .collect();
        let (bar, queue) =
            (console::count_bar("checking", jobs.len()), Mutex::new(jobs.iter().enumerate()));
        let next = || queue.lock().expect("taking a job does not panic").next();
        let work = |device| {
            let mut reports = Vec::new();
            while let Some((number, &(entry, dtype))) = next() {
                reports.push((number, (entry.name, dtype.name(), entry.check(device, dtype))));
                bar.inc(1);
            }
            reports
        };
        let mut reports: Vec<_> = thread::scope(|scope| {
            let workers: Vec<_> =
                devices.iter().map(|device| scope.spawn(move || work(device))).collect();
            workers
                .into_iter()
                .flat_map(|worker| worker.join().expect("a check does not panic"))
                .collect()
        });
        reports.sort_by_key(|&(number, _)| number);
        Ok(reports.into_iter().map(|(_, report)| report).collect())
    }
}
