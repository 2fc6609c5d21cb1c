//! The process's pool of up to four threads, for slow calls that must not hold up their caller,
//! such as freeing a memory region. The threads start when needed, and end after a second without
//! work.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::fork::PerProcess;
use crate::locks::{Mutex, MutexGuard};
use crate::parker::Parker;
use crate::threads::spawn;

const MAX_THREADS: usize = 4;
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// A slow call.
pub type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Pool {
    jobs: VecDeque<Job>,
    /// The idle threads. The one that has slept the shortest is last, and is woken first.
    idle: Vec<Waker>,
    threads: usize,
    /// The jobs of `submit_in_order`. It is `Some` while one thread is working through them.
    ordered: Option<VecDeque<Job>>,
}

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
    POOL.get_or_init(Mutex::default).lock()
}

/// Has a worker run `job`. If the process can start no thread at all, the caller runs it.
pub fn submit(job: impl FnOnce() + Send + 'static) {
    try_submit(Box::new(job)).unwrap_or_else(run);
}

/// Has a worker run `job`, or gives it back if there is none and the process can start none.
pub fn try_submit(job: Job) -> Result<(), Job> {
    let mut pool = pool();
    let idle = pool.idle.pop();
    if idle.is_none() && pool.threads < MAX_THREADS && spawn("ibcm-worker", work).is_ok() {
        pool.threads += 1;
    }
    if pool.threads == 0 {
        return Err(job);
    }
    pool.jobs.push_back(job);
    drop(pool);
    idle.into_iter().for_each(Waker::wake);
    Ok(())
}

/// Has a worker run `job` after every job that was submitted this way before it.
pub fn submit_in_order(job: impl FnOnce() + Send + 'static) {
    let mut queue = pool();
    let is_first = queue.ordered.is_none();
    queue.ordered.get_or_insert_default().push_back(Box::new(job));
    drop(queue);
    let next = || {
        let ordered = &mut pool().ordered;
        ordered.take_if(|jobs| jobs.is_empty());
        ordered.as_mut()?.pop_front()
    };
    if is_first {
        submit(move || std::iter::from_fn(next).for_each(run));
    }
}

fn run(job: Job) {
    // A panic has printed its message, and the other jobs must still run.
    let _ = catch_unwind(AssertUnwindSafe(job));
}

fn work() {
    Parker::with(|parker| {
        let (mut pool, mut deadline) = (pool(), None);
        loop {
            if let Some(job) = pool.jobs.pop_front() {
                MutexGuard::unlocked(&mut pool, || run(job));
                deadline = None;
            } else if Instant::now() < *deadline.get_or_insert(Instant::now() + IDLE_TIMEOUT) {
                pool.idle.push(parker.waker().clone());
                let left = deadline.map(|end| end.saturating_duration_since(Instant::now()));
                MutexGuard::unlocked(&mut pool, || parker.park(left));
                pool.idle.retain(|idle| !idle.will_wake(parker.waker()));
            } else {
                return pool.threads -= 1;
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn every_job_runs_on_one_of_four_threads_and_ordered_ones_in_order() {
        let ((threads, ran_on), (numbers, order)) = (channel(), channel());
        submit(|| panic!("on purpose"));
        for number in 0..1000 {
            let (threads, numbers) = (threads.clone(), numbers.clone());
            submit(move || threads.send((std::thread::current().id(), pool().threads)).unwrap());
            submit_in_order(move || numbers.send(number).unwrap());
        }
        drop((threads, numbers));
        assert!(order.iter().eq(0..1000));
        let (threads, counts): (HashSet<_>, Vec<_>) = ran_on.iter().unzip();
        assert!(!threads.contains(&std::thread::current().id()));
        assert!(counts.len() == 1000 && counts.iter().all(|&count| count <= 4));
    }
}
