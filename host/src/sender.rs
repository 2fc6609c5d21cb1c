//! Writes MADs to ports, and keeps hardware RoCE ports from blocking.
//!
//! On such a port, a write to umad waits up to a second for an unknown next hop. So a MAD is
//! written only if its next hop is known, and is otherwise parked until it is. A silent peer then
//! delays nobody else.
//!
//! A MAD with no route is dropped here, because rxe would put the port's QP1 into error for good.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_mad::Gid;
use ibcm_mad::port::{Envelope, MadPort, PortTables};
use ibcm_sys::{Mutex, Poller};
use rustix::io::Errno;

use crate::addr::{NeighbourWatch, Route, Routes, scoped};
use crate::error::{Error, Result};
use crate::kernel_cache::{CacheEpoch, KernelCache};
use crate::source::Source;

const MAX_PARKED_PEERS: usize = 1024;
const MAX_PARKED_PER_PEER: usize = 64;

/// Our port, our GID entry and the peer's GID.
type Destination = (PortId, u8, Gid);

pub(crate) struct Sender {
    known: KernelCache<Destination, ()>,
    parked: Mutex<Parked>,
    poller: Arc<Poller>,
    unsent: AtomicU64,
}

struct Parked {
    watch: NeighbourWatch<Destination>,
    mads: HashMap<Destination, (Arc<dyn MadPort>, Vec<Envelope>)>,
}

impl Sender {
    pub fn open(poller: &Arc<Poller>, epoch: &CacheEpoch) -> io::Result<Self> {
        let watch = NeighbourWatch::open()?;
        Source::ParkedMads.watch(poller, &watch)?;
        Ok(Self {
            known: KernelCache::new(epoch),
            parked: Mutex::new(Parked { watch, mads: HashMap::new() }),
            poller: poller.clone(),
            unsent: AtomicU64::new(0),
        })
    }

    /// Writes a MAD to a port that never waits for a next hop, or to one whose next hop is known.
    pub fn write(&self, mads: &dyn MadPort, mad: &Envelope) {
        mads.send(mad).unwrap_or_else(|cause| self.count_unsent(cause));
    }

    pub fn write_or_park(
        &self,
        routes: &Routes,
        (port, tables, mads): (PortId, &dyn PortTables, &Arc<dyn MadPort>),
        mad: &Envelope,
    ) {
        let (route, now) = (mad.peer.vector.global.unwrap_or_default(), Instant::now());
        let destination = (port, route.gid_index, route.gid);
        if self.known.get(now, &destination).is_some() {
            return self.write(&**mads, mad);
        }
        let mut parked = self.parked.lock();
        match parked.mads.get_mut(&destination) {
            Some((_, waiting)) if waiting.len() < MAX_PARKED_PER_PEER => waiting.push(mad.clone()),
            Some(_) => self.count_unsent("too many wait for the next hop"),
            None => match self.is_reachable(now, &mut parked, routes, tables, destination) {
                Ok(false) => {
                    parked.mads.insert(destination, (mads.clone(), vec![mad.clone()]));
                    // The background thread has a new deadline to keep.
                    self.poller.wake();
                }
                // The check needs a new descriptor, but sending does not. If descriptors have run
                // out, the MAD is sent unchecked, so that peers still hear from us.
                Err(cause) if !lacks_descriptors(&cause) => self.count_unsent(cause),
                _ => {
                    drop(parked);
                    self.write(&**mads, mad);
                }
            },
        }
    }

    /// Whether the next hop is known. If not, it is being watched.
    fn is_reachable(
        &self,
        now: Instant,
        parked: &mut Parked,
        routes: &Routes,
        tables: &dyn PortTables,
        destination: Destination,
    ) -> Result<bool> {
        let route = route(routes, tables, destination)?;
        if parked.mads.len() >= MAX_PARKED_PEERS
            && !route.next_hop.map_or(Ok(true), |hop| routes.knows(hop))?
        {
            return Err(io::Error::other("too many next hops are silent").into());
        }
        let known = parked.watch.watch(routes, &route, Duration::MAX, destination)?.is_some();
        if known && route.next_hop.map_or(Ok(true), |hop| routes.is_confirmed(hop))? {
            self.known.insert(now, destination, ());
        }
        Ok(known)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.parked.lock().watch.next_deadline()
    }

    /// Sends the MADs whose next hop has answered, and drops those whose next hop never will.
    pub fn unpark(&self, routes: &Routes) {
        let parked = &mut *self.parked.lock();
        for (destination, answered) in parked.watch.take_resolved(routes) {
            let Some((mads, waiting)) = parked.mads.remove(&destination) else { continue };
            for mad in &waiting {
                match answered {
                    true => self.write(&*mads, mad),
                    false => self.count_unsent("the next hop does not answer"),
                }
            }
        }
    }

    pub fn count_unsent(&self, cause: impl std::fmt::Display) {
        self.unsent.fetch_add(1, Relaxed);
        tracing::debug!("a MAD was not sent: {cause}");
    }

    pub fn unsent(&self) -> u64 {
        self.unsent.load(Relaxed)
    }
}

fn route(routes: &Routes, tables: &dyn PortTables, (_, index, peer): Destination) -> Result<Route> {
    let entry = tables.gid(index)?.ok_or_else(|| io::Error::other("our address is gone"))?;
    let scope = match &entry.interface {
        Some(name) => routes.interface_index(name)?,
        // An old kernel does not name it.
        None => routes.interface_with((entry.gid.to_ip(), 0).into()).unwrap_or(0),
    };
    // This query also waits in the kernel until an announced change is complete.
    if !routes.carries_traffic(scope)? {
        return Err(io::Error::other("the link is down").into());
    }
    Ok(routes.route(scoped(peer.to_ip(), 0, scope), Some(entry.gid.to_ip()))?)
}

fn lacks_descriptors(error: &Error) -> bool {
    matches!(error, Error::Io(cause)
        if matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE)))
}
