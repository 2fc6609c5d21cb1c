//! Follows all CM MADs on this host's ports, including the kernel's own, at its tracepoints.
//!
//! The tracepoint of a sent MAD does not give its destination. For a request, the peer is read from
//! the MAD itself. For any other, it is taken from another MAD with one of the same comm IDs.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ibcm_cm_core::PortId;
use ibcm_mad::cm::{CmMad, IpHeader, Message};
use ibcm_mad::port::{Direction, HardwarePort, MAD_SIZE, MadAddress};
use ibcm_mad::tracer::{KernelPort, Record, Tracer};
use ibcm_mad::{CommId, Gid, Lid};
use ibcm_sys::{Cache, Poller, time_until, uptime};
use rustix::event::{PollFd, PollFlags, poll};

use super::Capture;
use super::frame::{Ends, Local};
use crate::addr::kernel_port;
use crate::port::{Kind, Port};

/// How long a sent MAD, and all after it, wait for an answer that names its peer.
const PEER_TIMEOUT: Duration = Duration::from_secs(1);
const REMEMBERED_IDS: usize = 1 << 18;
const ID_LIFETIME: Duration = Duration::from_secs(365 * 86_400);

/// A MAD that a [`Watch`] has seen. Each pair is its source, then its destination.
pub struct Watched {
    /// When, counted from 1970.
    pub time: Duration,
    /// On InfiniBand. An unknown one is 0.
    pub lids: Option<[Lid; 2]>,
    /// On RoCE they are IP addresses. An unknown one is unspecified.
    pub gids: [Gid; 2],
    /// The MAD.
    pub bytes: [u8; MAD_SIZE],
}

/// Follows the CM's traffic on some ports.
pub struct Watch {
    tracer: Tracer,
    ports: Vec<(KernelPort, Port)>,
    capture: Option<Arc<Capture>>,
    /// The time since 1970 at which the monotonic clock began.
    boot: Duration,
    /// The peer of each comm ID, of either end, at a port.
    peers: Cache<(PortId, CommId), (Lid, Gid)>,
    /// Each with its port's place in `ports`.
    unread: VecDeque<(usize, Record, MadAddress)>,
}

fn message_in(record: &Record) -> Option<Message> {
    CmMad::parse(&record.mad).ok().map(|mad| mad.message)
}

fn comm_ids(record: &Record) -> impl Iterator<Item = CommId> + use<> {
    message_in(record).into_iter().flat_map(|message| message.comm_ids()).flatten()
}

/// Where a request says that it goes.
fn destination(port: &Port, record: &Record) -> Option<(Lid, Gid)> {
    match message_in(record)? {
        Message::Request(request) => Some((request.primary.remote_lid, request.primary.remote_gid)),
        Message::SidrRequest(request) if !port.is_infiniband => {
            Some((Lid(0), IpHeader::parse(&request.private_data).ok()?.0.destination.into()))
        }
        _ => None,
    }
}

impl Watch {
    /// Starts on these ports, with a tracer of all MADs. Each MAD that is taken is also captured.
    pub fn start(
        tracer: Tracer,
        hardware: Vec<HardwarePort>,
        capture: Option<Arc<Capture>>,
    ) -> io::Result<Self> {
        let (poller, mut ports) = (Arc::new(Poller::new()?), Vec::new());
        for (id, port) in (0..).zip(hardware) {
            let name = kernel_port(&port)?;
            tracer.select(name)?;
            ports.push((name, Port::new(PortId(id), Kind::Hardware(port), None, poller.clone())));
        }
        capture.as_deref().map(Capture::start).transpose()?;
        let boot = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(uptime());
        let (peers, unread) = (Cache::new(REMEMBERED_IDS), VecDeque::new());
        Ok(Self { tracer, ports, capture, boot, peers, unread })
    }

    /// Waits until the kernel has more MADs, at most for so long.
    pub fn wait(&mut self, timeout: Duration) {
        let readable = PollFd::new(&self.tracer, PollFlags::IN);
        // A signal only ends the wait early.
        let _ = poll(&mut [readable], time_until(Some(Instant::now() + timeout)).as_ref());
        self.ports.iter().for_each(|(_, port)| port.cache.refresh());
    }

    /// How many MADs have been lost since the last call, as they were not taken in time.
    pub fn take_lost(&self) -> u64 {
        self.tracer.take_losses().map_or(0, |losses| losses.count)
    }

    /// The next MAD. With `is_ending`, none is held back for its peer to be named.
    pub fn take(&mut self, is_ending: bool) -> io::Result<Option<Watched>> {
        while !self.name_first_peer() {
            match self.tracer.take() {
                Some(record) => self.add(record),
                None if is_ending || self.is_first_older_than(uptime()) => break,
                None => return Ok(None),
            }
            if self.unread.back().is_some_and(|(_, last, _)| self.is_first_older_than(last.time()))
            {
                break;
            }
        }
        let Some((place, record, peer)) = self.unread.pop_front() else { return Ok(None) };
        let port = &self.ports[place].1;
        let indices = (peer.vector.global.map(|route| route.gid_index), peer.pkey_index);
        let ends = Ends::new(record.direction(), &Local::read(port.tables(), indices), &peer);
        let time = self.boot + record.time();
        self.capture.as_ref().map(|capture| capture.write(time, &ends, &record.mad)).transpose()?;
        let lids = port.is_infiniband.then_some(ends.lids);
        Ok(Some(Watched { time, lids, gids: ends.gids, bytes: record.mad }))
    }

    fn is_first_older_than(&self, time: Duration) -> bool {
        self.unread.front().is_some_and(|(_, first, _)| first.time() + PEER_TIMEOUT < time)
    }

    /// Returns whether there is an unread MAD whose peer is known.
    fn name_first_peer(&mut self) -> bool {
        let Some((place, record, peer)) = self.unread.front_mut() else { return false };
        if record.direction() == Direction::Received {
            return true;
        }
        let (now, port) = (Instant::now(), self.ports[*place].1.id);
        let known = comm_ids(record).find_map(|id| self.peers.get(now, &(port, id)).copied());
        let Some((lid, gid)) = known else { return false };
        peer.vector.lid = lid;
        peer.vector.global.iter_mut().for_each(|route| route.gid = gid);
        true
    }

    fn add(&mut self, record: Record) {
        let Some(place) = self.ports.iter().position(|(name, _)| *name == record.port()) else {
            return;
        };
        let (port, is_sent) = (&self.ports[place].1, record.direction() == Direction::Sent);
        let Some(mut peer) = port.look_up(|cache| record.peer(cache)) else { return };
        let sender = (peer.vector.lid, peer.vector.global.unwrap_or_default().gid);
        if let Some(found) = if is_sent { destination(port, &record) } else { Some(sender) } {
            let expiry = Instant::now() + ID_LIFETIME;
            comm_ids(&record).for_each(|id| self.peers.insert((port.id, id), found, expiry));
        }
        if let Some(route) = peer.vector.global.as_mut().filter(|_| is_sent)
            && let Ok(Some(own)) = port.cache.entry_at(route.gid_index)
            && own.gid.to_ip().is_ipv4()
        {
            route.gid = IpAddr::from(Ipv4Addr::UNSPECIFIED).into();
        }
        // What we send to ourselves has been seen already, and a copy would look like a resend.
        if is_sent || !self.is_ours(port, sender) {
            self.unread.push_back((place, record, peer));
        }
    }

    /// LIDs repeat from one subnet to the next, so only the port's own counts.
    fn is_ours(&self, port: &Port, (lid, gid): (Lid, Gid)) -> bool {
        match port.is_infiniband {
            true => port.tables().status().is_ok_and(|status| status.lid == lid),
            false => self.ports.iter().any(|(_, port)| port.cache.entry_of(gid).is_some()),
        }
    }
}
