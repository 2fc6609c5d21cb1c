mod atomics;
mod faults;
mod network;
mod recordings;
mod recovery;
mod shared_queues;
mod transfers;
mod windows;
