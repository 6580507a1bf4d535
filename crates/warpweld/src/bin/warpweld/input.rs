//! Text from a flag, a file or standard input.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Result, anyhow, bail};

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Input {
    /// The text [default: standard input]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the text from a UTF-8 file
    #[arg(short, long)]
    file: Option<PathBuf>,
}

impl Input {
    /// The whole text.
    pub fn text(&self) -> Result<String> {
        match (&self.prompt, &self.file) {
            (Some(text), _) => Ok(text.clone()),
            (_, Some(path)) => read_file(path),
            _ if io::stdin().is_terminal() => {
                bail!("no text was given; use -p TEXT or -f FILE, or pipe it in")
            }
            _ => clean(io::read_to_string(io::stdin()), "standard input"),
        }
    }

    /// The text as a prompt. As in llama.cpp, the newline that ends a file is no part of it.
    pub fn prompt(&self) -> Result<String> {
        let text = self.text()?;
        Ok(if self.prompt.is_some() { text } else { without_last_newline(text) })
    }
}

pub fn read_file(path: &Path) -> Result<String> {
    clean(fs::read_to_string(path), path.display())
}

pub fn without_last_newline(mut text: String) -> String {
    text.truncate(text.strip_suffix('\n').unwrap_or(&text).len());
    text
}

/// Undoes what editors on Windows add: a byte order mark, and a return before each newline.
fn clean(text: io::Result<String>, source: impl fmt::Display) -> Result<String> {
    let text = text.map_err(|error| anyhow!("{source}: {error}"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n"))
}
