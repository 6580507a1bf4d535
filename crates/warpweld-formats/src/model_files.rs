//! A model on disk, in either format.

use std::path::Path;

use crate::checkpoint::{self, Checkpoint};
use crate::gguf::{Gguf, naming};
use crate::{Error, Result, Tensors};

/// A model's files, opened and mapped.
#[derive(Debug)]
pub enum ModelFiles {
    /// A GGUF file or its shards.
    Gguf(Gguf),
    /// A folder of safetensors.
    Safetensors(Checkpoint),
}

impl ModelFiles {
    /// Opens a GGUF file, a folder of safetensors, or the folder of a `.safetensors` file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let folder = if path.is_dir() {
            path
        } else if path.is_file() && checkpoint::is_safetensors(path) {
            path.parent().filter(|parent| parent.is_dir()).unwrap_or(Path::new("."))
        } else {
            return Gguf::open(path).map(Self::Gguf);
        };
        let files = checkpoint::file_names(folder)?;
        let gguf = files.iter().find(|name| naming::is_model(name));
        match gguf.filter(|_| !files.iter().any(checkpoint::is_safetensors)) {
            Some(name) => {
                Err(Error::file(folder, format!("name a GGUF file in it, such as {name}")))
            }
            None => Checkpoint::open(folder).map(Self::Safetensors),
        }
    }

    /// The model's tensors.
    pub fn tensors(&self) -> &Tensors {
        match self {
            Self::Gguf(gguf) => gguf.tensors(),
            Self::Safetensors(checkpoint) => checkpoint.tensors(),
        }
    }
}
