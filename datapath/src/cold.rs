//! A hint to the compiler about branches, which keeps rare cases out of the fast paths of posting
//! and polling.

/// Tells the compiler that the branch which calls it is seldom taken.
#[cold]
#[inline]
pub(crate) fn unusual() {}
