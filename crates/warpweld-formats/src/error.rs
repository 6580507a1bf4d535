//! What can go wrong with a model's files.

use std::io;
use std::path::{Path, PathBuf};

/// A failure to find, fetch or read a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused to read or write a file.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// A file or folder is missing, or is not what it should be.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A metadata value is missing or has the wrong type.
    #[error("the model's metadata {key:?} {problem}")]
    Metadata {
        /// The value's key.
        key: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A tensor is missing or cannot be used.
    #[error("the model's tensor {name:?} {problem}")]
    Tensor {
        /// The tensor's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A model could not be had from the Hub.
    #[error("{repository}: {problem}")]
    Hub {
        /// The model's `owner/name`.
        repository: String,
        /// What went wrong, and what to do.
        problem: String,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }
}

/// The result of this crate's fallible functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;
