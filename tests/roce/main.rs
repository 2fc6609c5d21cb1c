//! Against Linux, in the RoCE lab.
