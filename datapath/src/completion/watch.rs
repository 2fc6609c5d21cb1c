//! What a queue pair's completions say of its connection.
//!
//! The thread that polls notes successes and failures in a `QpWatch`. That reports the first
//! receive and the first failure to the connection manager, and tells the `Keepalive` whether the
//! queue pair was idle.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};

use ibcm_sys::Generation;

use super::WcStatus;
use crate::backend::status;

/// What a queue pair's completions say of its connection. Each is reported once at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sign {
    /// A message has arrived, so the peer is ready.
    Received,
    /// A request has failed, so the queue pair is in ERR.
    Failed(WcStatus),
}

const ANY_SUCCESS: u8 = 1;
const FIRST_RECEIVE: u8 = 2;

/// Shared by a queue pair, the thread that polls for it and the thread that probes its peer.
pub(crate) struct QpWatch {
    /// The successes that someone waits to hear of: `ANY_SUCCESS`, `FIRST_RECEIVE`, or both. It is
    /// 0 while the queue pair is busy, so polling then has nothing to note.
    awaited: AtomicU8,
    has_failed: AtomicBool,
    is_probing: AtomicBool,
    report: OnceLock<Box<dyn Fn(Sign) + Send + Sync>>,
    generation: Generation,
}

impl QpWatch {
    pub fn new(generation: Generation) -> Self {
        let (awaited, has_failed, is_probing, report) = Default::default();
        Self { awaited, has_failed, is_probing, report, generation }
    }

    /// Sets the function that gets the signs. Returns false if one is set already.
    pub fn report_to(&self, report: Box<dyn Fn(Sign) + Send + Sync>) -> bool {
        let is_first = self.report.set(report).is_ok();
        if is_first {
            self.awaited.store(ANY_SUCCESS | FIRST_RECEIVE, Release);
        }
        is_first
    }

    #[inline(always)]
    pub fn note_success(&self, is_receive: bool) {
        if self.awaited.load(Relaxed) != 0 {
            self.note_news(is_receive);
        }
    }

    /// Whether a success would tell it nothing.
    #[inline]
    pub fn awaits_nothing(&self) -> bool {
        self.awaited.load(Relaxed) == 0
    }

    #[cold]
    fn note_news(&self, is_receive: bool) {
        let seen = if is_receive { ANY_SUCCESS | FIRST_RECEIVE } else { ANY_SUCCESS };
        if self.awaited.fetch_and(!seen, AcqRel) & seen & FIRST_RECEIVE != 0 {
            self.send(Sign::Received);
        }
    }

    pub fn note_failure(&self, failure: WcStatus) {
        if !self.has_failed.swap(true, Relaxed) {
            self.send(Sign::Failed(failure));
        }
    }

    /// Whether a request has failed. An RC queue pair is then in ERR.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Whether a request has failed since the last call.
    #[inline]
    pub fn take_failure(&self) -> bool {
        self.has_failed() && self.has_failed.swap(false, Relaxed)
    }

    pub fn ignore_first_receive(&self) {
        self.awaited.fetch_and(!FIRST_RECEIVE, Relaxed);
    }

    /// Whether no success has been polled since the last call.
    pub fn was_idle(&self) -> bool {
        self.awaited.fetch_or(ANY_SUCCESS, Relaxed) & ANY_SUCCESS != 0
    }

    /// Takes the one slot for a probe, unless it is in use or the queue pair has failed.
    pub fn begin_probe(&self) -> bool {
        !self.has_failed() && !self.is_probing.swap(true, AcqRel)
    }

    /// Returns whether a probe was under way. If not, the completion is of an earlier queue pair
    /// with this number.
    #[cold]
    pub fn end_probe(&self, code: u32) -> bool {
        if self.is_probing.load(Acquire) && code != status::SUCCESS {
            self.note_failure(WcStatus::from_code(code));
        }
        self.is_probing.swap(false, AcqRel)
    }

    fn send(&self, sign: Sign) {
        // In a child of `fork`, a thread that is gone may hold the locks that a report needs.
        if let Some(report) = self.report.get().filter(|_| !self.generation.is_inherited()) {
            report(sign);
        }
    }
}
