mod faults;
mod network;
mod recordings;
mod recovery;
mod transfers;
