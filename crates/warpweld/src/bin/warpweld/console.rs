//! Results on standard output; notes and progress on standard error.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The reader of standard output has gone. That ends a command, and is no failure.
#[derive(Debug)]
pub struct ClosedPipe;

impl fmt::Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

/// Writes to standard output at once.
pub fn write(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes.as_ref()).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => anyhow!(ClosedPipe),
        _ => anyhow!("cannot write to standard output: {error}"),
    })
}

/// Writes a piece of text to standard error, and carries on if nobody is listening.
pub fn aside(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes one line of JSON to standard output.
pub fn write_json(value: &impl serde::Serialize) -> Result<()> {
    write(serde_json::to_string(value)? + "\n")
}

/// Like `println!`, but returns a failure to write.
macro_rules! say {
    ($($line:tt)+) => { $crate::console::write(format!($($line)+) + "\n") };
}

/// Like `eprintln!`, but carries on if nobody is listening.
macro_rules! note {
    ($($line:tt)+) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($line)+);
    }};
}

pub(crate) use {note, say};

/// A progress bar that counts bytes.
pub fn byte_bar(label: &str, total_bytes: u64) -> ProgressBar {
    bar(label, total_bytes, "{bytes}/{total_bytes} at {bytes_per_sec}")
}

/// A progress bar that counts rounds of work.
pub fn count_bar(label: &str, total: usize) -> ProgressBar {
    bar(label, total as u64, "{pos}/{len} {msg}")
}

/// It shows only on a terminal, and vanishes when it is dropped.
fn bar(label: &str, total: u64, amount: &str) -> ProgressBar {
    let template = format!("{{prefix}} [{{bar:30}}] {amount} ({{eta}} left)");
    let style = ProgressStyle::with_template(&template).expect("the template is well formed");
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
    let bar = bar.with_prefix(label.to_owned()).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
