//! Against Linux, in the RoCE lab. `tests/lab/run [FILTER]` boots it and runs these one at a time.

mod absent_hosts;
mod bad_access;
mod bad_input;
mod crowds;
mod datagrams;
mod descriptors;
mod doctor;
mod endings;
mod foreign;
mod harness;
mod lending;
mod link;
mod losses;
mod memory;
mod mock_sa;
mod nvme;
mod ping;
mod probe;
mod qp_attributes;
mod rping;
mod saboteur;
mod sharing;
mod streams;
mod teardown;
