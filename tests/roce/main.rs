//! Against Linux, in the RoCE lab. `tests/lab/run [FILTER]` boots it and runs these one at a time.

mod absent_hosts;
mod bad_input;
mod descriptors;
mod endings;
mod harness;
mod ping;
mod qp_attributes;
mod rping;
mod streams;
