//! A hint to the compiler about branches.

/// Tells the compiler that the branch which calls it is seldom taken.
#[cold]
#[inline]
pub(crate) fn unusual() {}
