//! Safe RDMA buffers and queues.

pub mod seam;
