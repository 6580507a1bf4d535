//! `warpweld pull`.

use anyhow::Result;
use serde_json::json;
use warpweld::formats::{Hub, Source};

use crate::console::{self, say};
use crate::model::{ModelArg, download_progress};

#[derive(clap::Args)]
pub struct Pull {
    #[command(flatten)]
    model: ModelArg,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Pull {
    pub fn execute(self) -> Result<()> {
        let path = match Source::parse(&self.model.name)? {
            Source::Hub(name) => Hub::from_env().pull(&name, &mut download_progress())?,
            Source::Path(path) => path,
        };
        let path = path.to_string_lossy();
        if self.json { console::write_json(&json!({ "path": path })) } else { say!("{path}") }
    }
}
