//! `warpweld ops`.

mod bench;
mod cases;
mod check;

use anyhow::Result;
use warpweld::ops::suite::Entry;

#[derive(clap::Subcommand)]
pub enum Ops {
    /// Check every op against the f64 reference on a device
    Check(check::Check),
    /// Time ops in graph replay
    Bench(bench::Bench),
    /// Print the smaller cases that are checked, with the reference's results, as lines of JSON
    #[command(hide = true)]
    Cases(cases::Cases),
}

impl Ops {
    pub fn execute(self) -> Result<()> {
        match self {
            Self::Check(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Cases(command) => command.execute(),
        }
    }
}

/// Which ops a command is about.
#[derive(clap::Args)]
struct Selection {
    /// Only these ops, such as rms_norm,rope
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = Entry::named)]
    only: Vec<&'static Entry>,
}

impl Selection {
    fn entries(&self) -> Vec<&'static Entry> {
        if self.only.is_empty() { Entry::all().collect() } else { self.only.clone() }
    }
}
