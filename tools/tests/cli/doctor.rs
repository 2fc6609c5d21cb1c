//! `doctor`, on a host with or without RDMA.
