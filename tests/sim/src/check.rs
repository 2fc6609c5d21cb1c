//! How a check fails.

/// The error says which check broke.
pub(crate) type Checked<T = ()> = Result<T, String>;

/// Fails a check, with a message that starts with the check's name.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}
