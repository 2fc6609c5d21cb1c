//! An RDMA device in software.
