//! The errors of checking, compiling and running a plan.

/// The result of a back end's work.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a plan could not be compiled or run. Each prints as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The plan names a weight that was not supplied.
    #[error("the model has no tensor `{0}`")]
    MissingWeight(String),
    /// A weight does not have the shape that its step needs.
    #[error("tensor `{name}` is {found:?} (rows, columns), but the model needs {expected:?}")]
    WeightShape {
        /// The weight's name.
        name: String,
        /// The shape that the step needs.
        expected: [usize; 2],
        /// The shape that the weight has.
        found: [usize; 2],
    },
    /// An argument makes no sense, on any device.
    #[error("{op}: {reason}")]
    Invalid {
        /// What was being done.
        op: &'static str,
        /// What was expected, and what was found.
        reason: String,
    },
    /// The request is sound, but this device cannot serve it.
    #[error("{0}")]
    Unsupported(String),
    /// The device is absent or cannot be opened.
    #[error("{0}")]
    NoDevice(String),
    /// The model and its cache do not fit.
    #[error(
        "not enough device memory: the model and its cache need {} MiB and {} MiB are free; \
         try a smaller context or a smaller quantisation",
        needed_bytes.div_ceil(1 << 20),
        free_bytes >> 20
    )]
    OutOfMemory {
        /// The memory that was asked for.
        needed_bytes: u64,
        /// The memory that was free.
        free_bytes: u64,
    },
    /// The driver or the simulator reported a fault.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(op: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { op, reason: reason.into() }
    }
}

/// Returns [`Error::Invalid`] with a formatted reason unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($holds:expr, $op:expr, $($reason:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::Error::invalid($op, format!($($reason)+)));
        }
    }};
}
