//! Threads that cannot work without each other.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::thread;

thread_local! {
    static HIRING: RefCell<Option<Crew>> = const { RefCell::new(None) };
}

/// The threads that were [spawned](crate::spawn) during [`hire`](Self::hire), and those that they
/// spawn in turn. Clones share it.
#[derive(Clone, Default)]
pub struct Crew(Arc<Shared>);

#[derive(Default)]
struct Shared {
    casualty: OnceLock<String>,
    alarm: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// Makes a crew the thread's own, until it is dropped.
struct Hiring(Option<Crew>);

impl Drop for Hiring {
    fn drop(&mut self) {
        HIRING.set(self.0.take());
    }
}

/// Reports a panic to the crew.
struct Member(Crew);

impl Drop for Member {
    fn drop(&mut self) {
        if thread::panicking() {
            let Shared { casualty, alarm } = &*self.0.0;
            casualty.get_or_init(|| thread::current().name().unwrap_or_default().into());
            alarm.get().inspect(|alarm| alarm());
        }
    }
}

impl Crew {
    /// Runs `work`, and takes on each thread that it spawns.
    pub fn hire<T>(&self, work: impl FnOnce() -> T) -> T {
        let _hiring = Hiring(HIRING.replace(Some(self.clone())));
        work()
    }

    /// The name of the first of its threads to have died of a panic.
    pub fn casualty(&self) -> Option<&str> {
        self.0.casualty.get().map(String::as_str)
    }

    /// Has each thread that dies from now on call `alarm`. A crew takes one.
    pub fn on_death(&self, alarm: impl Fn() + Send + Sync + 'static) {
        self.0.alarm.get_or_init(|| Box::new(alarm));
    }
}

/// Makes a new thread's `work` that of a member of the caller's crew, if it has one.
pub(crate) fn enlist<T>(work: impl FnOnce() -> T) -> impl FnOnce() -> T {
    // An exit handler runs after the thread's locals are gone.
    let crew = HIRING.try_with(|crew| crew.borrow().clone()).ok().flatten();
    move || match crew.map(Member) {
        Some(member) => member.0.hire(work),
        None => work(),
    }
}

#[cfg(test)]
mod tests {
    use super::Crew;
    use crate::spawn;

    #[test]
    fn a_crew_hears_of_the_death_of_its_threads_and_theirs_but_of_no_other() {
        let (crew, (alarm, alarms)) = (Crew::default(), std::sync::mpsc::channel());
        crew.on_death(move || alarm.send(()).unwrap());
        let die = |name| spawn(name, || panic!("on purpose")).unwrap().join().is_err();
        assert!(crew.hire(|| spawn("well", || true)).unwrap().join().unwrap());
        assert!(die("stranger"));
        assert_eq!((crew.casualty(), alarms.try_iter().count()), (None, 0));
        assert!(crew.hire(|| spawn("parent", move || die("child"))).unwrap().join().unwrap());
        assert_eq!((crew.casualty(), alarms.try_iter().count()), (Some("child"), 1));
    }
}
