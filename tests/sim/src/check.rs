//! The result type and the `ensure!` macro with which every check in this crate fails. README.md
//! lists the checks by name.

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
