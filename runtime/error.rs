//! The one error type.

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a sentence that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A flag, shape, size or path is wrong. Nothing ran.
    Input,
    /// A driver, GPU or library that was asked for is missing.
    Unavailable,
    /// A wait for another rank, or for a kernel, timed out.
    Timeout,
    /// This rank gave up because another one failed.
    Cancelled,
    /// Anything else: a failed check, or an error from the driver, NCCL or the file system.
    Failed,
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The exit code: 2 if what the user asked for is wrong or missing, and 1 for any other failure.
    pub(crate) fn exit_code(&self) -> u8 {
        if matches!(self.kind, ErrorKind::Input | ErrorKind::Unavailable) { 2 } else { 1 }
    }

    /// The same error, with `place` before its message.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

/// Tells the user something that is neither a result nor an error, on standard error.
pub(crate) fn note(text: impl std::fmt::Display) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("note: {text}\n").as_bytes());
}

/// An [`Error`] of a kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)*)) };
}

/// Returns an input error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!(Input, $($message)*));
        }
    };
}

pub(crate) use {error, require};
