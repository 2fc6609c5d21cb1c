//! The thread that sends the MADs of hardware RoCE ports.
//!
//! There a write to umad waits up to a second for an unknown next hop. So a caller writes only
//! to one that was known a moment ago, and this thread parks any other MAD until the kernel knows its
//! next hop: a silent peer delays nobody else.
//!
//! It drops a MAD that has no way out. rxe would put the whole port's QP1 into error for good.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::addr::{NeighbourWatch, Route, Routes, scoped};
use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded};
use ibcm_cm_core::PortId;
use ibcm_mad::Gid;
use ibcm_mad::port::{Envelope, HardwarePort, MadPort, PortTables};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::memo::{Calm, Memo};
use ibcm_sys::{Wakeup, time_until};

const MAX_QUEUED: usize = 16_384;
const MAX_PARKED_PEERS: usize = 1024;
const MAX_PARKED_PER_PEER: usize = 64;

/// A port, as the thread needs it.
pub(crate) struct Outlet {
    pub id: PortId,
    pub tables: HardwarePort,
    pub mads: Arc<dyn MadPort>,
}

enum Job {
    Send(Arc<Outlet>, Envelope),
    /// Drops the sender, to say that the jobs before it are done.
    Flush(Sender<()>),
}

pub(crate) struct Outbox {
    jobs: Option<Sender<Job>>,
    wakeup: Arc<Wakeup>,
    unsent: Arc<AtomicU64>,
    known: Arc<Memo<Destination, ()>>,
    /// MADs that the thread has yet to send or park, which none may overtake.
    in_hand: Arc<AtomicUsize>,
    thread: Option<JoinHandle<()>>,
}

impl Outbox {
    pub fn start(unsent: Arc<AtomicU64>, calm: &Calm) -> io::Result<Self> {
        let (jobs, queue) = bounded(MAX_QUEUED);
        let wakeup = Arc::new(Wakeup::new()?);
        let (known, in_hand) = (Arc::new(Memo::new(calm)), Arc::<AtomicUsize>::default());
        let mut courier = Courier {
            routes: Routes::open()?,
            watch: NeighbourWatch::open()?,
            parked: HashMap::new(),
            known: known.clone(),
            in_hand: in_hand.clone(),
            unsent: unsent.clone(),
        };
        let woken = wakeup.clone();
        let thread = ibcm_sys::spawn("ibcm-send", move || courier.run(&queue, &woken))?;
        Ok(Self { jobs: Some(jobs), wakeup, unsent, known, in_hand, thread: Some(thread) })
    }

    pub fn send(&self, outlet: &Arc<Outlet>, mad: Envelope) {
        let is_known = || self.known.recall_afresh(&destination(outlet, &mad)).is_some();
        if self.in_hand.load(Acquire) == 0 && is_known() {
            return outlet
                .mads
                .send(&mad)
                .unwrap_or_else(|cause| count_unsent(&self.unsent, cause));
        }
        self.in_hand.fetch_add(1, Relaxed);
        if !self.queue(Job::Send(outlet.clone(), mad)) {
            self.in_hand.fetch_sub(1, Relaxed);
            self.unsent.fetch_add(1, Relaxed);
        }
    }

    pub fn backlog(&self) -> usize {
        self.jobs.as_ref().map_or(0, Sender::len)
    }

    pub fn flush(&self, deadline: Instant) {
        let (marker, done) = bounded(0);
        if self.queue(Job::Flush(marker)) {
            let _done_or_late = done.recv_deadline(deadline);
        }
    }

    fn queue(&self, job: Job) -> bool {
        let queued = self.jobs.as_ref().is_some_and(|jobs| jobs.try_send(job).is_ok());
        self.wakeup.raise();
        queued
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.jobs = None;
        self.wakeup.raise();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Our port, our GID entry and the peer's GID.
type Destination = (PortId, u8, Gid);

fn destination(outlet: &Outlet, mad: &Envelope) -> Destination {
    let route = mad.peer.vector.global.unwrap_or_default();
    (outlet.id, route.gid_index, route.gid)
}

struct Courier {
    routes: Routes,
    watch: NeighbourWatch<Destination>,
    parked: HashMap<Destination, (Arc<Outlet>, Vec<Envelope>)>,
    known: Arc<Memo<Destination, ()>>,
    in_hand: Arc<AtomicUsize>,
    unsent: Arc<AtomicU64>,
}

impl Courier {
    fn run(&mut self, jobs: &Receiver<Job>, wakeup: &Wakeup) {
        loop {
            match jobs.try_recv() {
                Ok(Job::Send(outlet, mad)) => {
                    self.send_or_park(outlet, mad);
                    self.in_hand.fetch_sub(1, Release);
                }
                Ok(Job::Flush(marker)) => drop(marker),
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => {
                    let mut watched = [
                        PollFd::new(wakeup, PollFlags::IN),
                        PollFd::new(&self.watch, PollFlags::IN),
                    ];
                    let _looked_at_below =
                        poll(&mut watched, time_until(self.watch.next_deadline()).as_ref());
                    let news = !watched[1].revents().is_empty();
                    wakeup.clear();
                    if news {
                        self.unpark();
                    }
                }
            }
            if !self.parked.is_empty() {
                self.unpark();
            }
        }
    }

    fn send_or_park(&mut self, outlet: Arc<Outlet>, mad: Envelope) {
        let destination = destination(&outlet, &mad);
        if let Some((_, waiting)) = self.parked.get_mut(&destination) {
            if waiting.len() >= MAX_PARKED_PER_PEER {
                return self.lose("too many wait for the next hop");
            }
            return waiting.push(mad);
        }
        match self.is_reachable(&outlet, destination) {
            Ok(true) => self.send(&outlet, &mad),
            Ok(false) => drop(self.parked.insert(destination, (outlet, vec![mad]))),
            // Checking takes a descriptor, and sending does not. Peers must still hear from us.
            Err(cause) if lacks_descriptors(&cause) => self.send(&outlet, &mad),
            Err(cause) => self.lose(cause),
        }
    }

    /// Whether the next hop is known. If not, it is being watched.
    fn is_reachable(&mut self, outlet: &Outlet, destination: Destination) -> crate::Result<bool> {
        let now = Instant::now();
        if self.known.recall_afresh(&destination).is_some() {
            return Ok(true);
        }
        let route = self.route(outlet, destination)?;
        if self.parked.len() >= MAX_PARKED_PEERS
            && !route.next_hop.map_or(Ok(true), |hop| self.routes.knows(hop))?
        {
            return Err(io::Error::other("too many next hops are silent").into());
        }
        let known = self.watch.watch(&self.routes, &route, Duration::MAX, destination)?.is_some();
        if known && route.next_hop.map_or(Ok(true), |hop| self.routes.is_sure_of(hop))? {
            self.known.keep(destination, (), now);
        }
        Ok(known)
    }

    fn route(&self, outlet: &Outlet, (_, gid_index, peer): Destination) -> crate::Result<Route> {
        let entry =
            outlet.tables.gid(gid_index)?.ok_or_else(|| io::Error::other("our address is gone"))?;
        let scope = self.routes.interface_index(entry.interface.as_deref().unwrap_or_default())?;
        // This also waits for the end of a change that has been announced.
        if !self.routes.carries_traffic(scope)? {
            return Err(io::Error::other("the link is down").into());
        }
        Ok(self.routes.route(scoped(peer.to_ip(), 0, scope), Some(entry.gid.to_ip()))?)
    }

    fn unpark(&mut self) {
        for (destination, answered) in self.watch.settle(&self.routes) {
            let Some((outlet, waiting)) = self.parked.remove(&destination) else { continue };
            for mad in waiting {
                if answered {
                    self.send(&outlet, &mad)
                } else {
                    self.lose("the next hop does not answer")
                }
            }
        }
    }

    fn send(&self, outlet: &Outlet, mad: &Envelope) {
        outlet.mads.send(mad).unwrap_or_else(|cause| self.lose(cause));
    }

    fn lose(&self, cause: impl std::fmt::Display) {
        count_unsent(&self.unsent, cause);
    }
}

fn lacks_descriptors(error: &crate::Error) -> bool {
    matches!(error, crate::Error::Io(cause)
        if matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE)))
}

pub(crate) fn count_unsent(unsent: &AtomicU64, cause: impl std::fmt::Display) {
    unsent.fetch_add(1, Relaxed);
    tracing::debug!("a MAD was not sent: {cause}");
}
