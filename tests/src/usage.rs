//! Measures this process's memory, threads, descriptors and CPU time, for tests and benchmarks.

use std::fs;
use std::path::Path;
use std::time::Duration;

fn field(status: impl AsRef<Path>, name: &str) -> u64 {
    let status = fs::read_to_string(status).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    value.trim_end_matches("kB").trim().parse().unwrap()
}

fn tasks() -> impl Iterator<Item = std::path::PathBuf> {
    fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path())
}

/// The process's resident memory, in KiB.
pub fn resident() -> u64 {
    field("/proc/self/status", "VmRSS:")
}

/// How many threads the process has.
pub fn threads() -> u64 {
    field("/proc/self/status", "Threads:")
}

/// How many descriptors the process has open, without the one that is needed to list them.
pub fn descriptors() -> u64 {
    fs::read_dir("/proc/self/fd").unwrap().count() as u64 - 1
}

/// How many context switches the process's threads have had, without the calling thread's.
pub fn switches_of_other_threads() -> u64 {
    let own = fs::read_link("/proc/thread-self").unwrap();
    let others = tasks().filter(|task| task.file_name() != own.file_name());
    let kinds = ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
    others.flat_map(|task| kinds.map(|kind| field(task.join("status"), kind))).sum()
}

/// The CPU time of all of the process's threads.
pub fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only fills the struct.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
