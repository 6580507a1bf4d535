//! `warpweld tokenize`.

use anyhow::Result;

use crate::console;
use crate::input::Input;
use crate::model::ModelArg;

#[derive(clap::Args)]
pub struct Tokenize {
    #[command(flatten)]
    model: ModelArg,
    #[command(flatten)]
    input: Input,
    /// Leave out the token that the model wants at the start of a prompt
    #[arg(long)]
    no_bos: bool,
    /// Changes nothing: the output is always a JSON array
    #[arg(long)]
    json: bool,
}

impl Tokenize {
    pub fn execute(self) -> Result<()> {
        let text = self.input.text()?;
        let tokenizer = self.model.open()?.tokenizer()?;
        let ids = tokenizer.encode_raw(&text)?;
        console::write_json(&if self.no_bos { ids } else { tokenizer.with_bos(ids) })
    }
}
