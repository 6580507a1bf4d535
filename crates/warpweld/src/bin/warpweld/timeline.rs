//! Timelines in the Trace Event format, which Perfetto opens.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use warpweld_core::Span;

/// Passes side by side. Each is shown as a process, and each of its tracks as a thread.
#[derive(Default)]
pub struct Timeline {
    events: Vec<Value>,
    passes: usize,
}

impl Timeline {
    pub fn add(&mut self, name: &str, spans: &[Span]) {
        self.passes += 1;
        let pid = self.passes;
        self.events
            .push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
        let origin_ns = spans.iter().map(|span| span.start_ns).min().unwrap_or(0);
        let microseconds = |from_ns: u64, to_ns: u64| to_ns.saturating_sub(from_ns) as f64 / 1e3;
        self.events.extend(spans.iter().map(|&Span { name, track, start_ns, end_ns }| {
            let (ts, dur) = (microseconds(origin_ns, start_ns), microseconds(start_ns, end_ns));
            json!({"ph": "X", "name": name, "pid": pid, "tid": track, "ts": ts, "dur": dur})
        }));
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_vec(&self.events)?;
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    }
}
