//! Groups of threads that cannot work without each other.
//!
//! A thread from `spawn` joins its parent's group. If it panics, the group's handler runs, so that
//! the owner can fail whatever waits for that thread.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::thread;

thread_local! {
    static CURRENT: RefCell<Option<ThreadGroup>> = const { RefCell::new(None) };
}

type Handler = Box<dyn Fn(&str) + Send + Sync>;

/// The threads that were [spawned](crate::spawn) during [`enter`](Self::enter), and those that they
/// spawn in turn. Clones share it.
#[derive(Clone, Default)]
pub struct ThreadGroup(Arc<OnceLock<Handler>>);

/// Restores the thread's former group when it is dropped.
struct Entered(Option<ThreadGroup>);

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

/// Reports a panic to the group.
struct Member(ThreadGroup);

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(handler) = self.0.0.get().filter(|_| thread::panicking()) {
            handler(thread::current().name().unwrap_or_default());
        }
    }
}

impl ThreadGroup {
    /// Runs `work`, and takes in each thread that it spawns.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _entered = Entered(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// Sets the handler that a panicking member calls with its name. Only a group's first handler
    /// is kept.
    pub fn on_panic(&self, handler: impl Fn(&str) + Send + Sync + 'static) {
        self.0.get_or_init(|| Box::new(handler));
    }
}

/// Wraps a new thread's `work`, so that it runs in the caller's group, if the caller has one.
pub(crate) fn in_current_group<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    // An exit handler runs after the thread's locals are gone.
    let group = CURRENT.try_with(|group| group.borrow().clone()).ok().flatten();
    move || match group.map(Member) {
        Some(member) => member.0.enter(work),
        None => work(),
    }
}

#[cfg(test)]
mod tests {
    use super::ThreadGroup;
    use crate::spawn;

    #[test]
    fn a_group_hears_of_the_panics_of_its_threads_and_theirs_but_of_no_other() {
        let (group, (report, reports)) = (ThreadGroup::default(), std::sync::mpsc::channel());
        group.on_panic(move |name| report.send(name.to_owned()).unwrap());
        let die = |name| spawn(name, || panic!("on purpose")).unwrap().join().is_err();
        assert!(group.enter(|| spawn("well", || true)).unwrap().join().unwrap());
        assert!(die("stranger"));
        assert_eq!(reports.try_iter().count(), 0);
        assert!(group.enter(|| spawn("parent", move || die("child"))).unwrap().join().unwrap());
        assert_eq!(Vec::from_iter(reports.try_iter()), ["child"]);
    }
}
