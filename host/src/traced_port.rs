//! A port beside ib_cm, which gets the answers to its requests in class version 2 from the tracer.
//!
//! The tracer copies the answers to the kernel's own requests too. So the port notes the comm ID of
//! each request that it sends, and takes only what names one of those.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, CLASS_VERSION, CmMad, Message};
use ibcm_mad::port::{Envelope, MadPort, PortTables, UmadPort};
use ibcm_mad::tracer::{KernelPort, Losses, Record, Tracer};
use ibcm_sys::Mutex;

/// Longer than the longest pause between two copies of a message, even after an MRA.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(180);
const MIN_IDS_TO_SWEEP: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    AwaitsAnswer(Instant),
    Established,
}

/// The comm IDs and SIDR request IDs that we have in use in class version 2.
#[derive(Default)]
struct OurIds {
    stages: HashMap<CommId, Stage>,
    after_last_sweep: usize,
}

impl OurIds {
    fn note_sent(&mut self, now: Instant, message: &Message) {
        let [Some(id), _] = message.comm_ids() else { return };
        let is_established = self.stages.get(&id) == Some(&Stage::Established);
        match message {
            Message::Rtu(_) => self.stages.insert(id, Stage::Established),
            Message::Reject(_) | Message::DisconnectReply(_) => self.stages.remove(&id),
            _ if is_established && !matches!(message, Message::DisconnectRequest(_)) => return,
            _ => self.stages.insert(id, Stage::AwaitsAnswer(now + ANSWER_TIMEOUT)),
        };
        if self.stages.len() >= MIN_IDS_TO_SWEEP.max(2 * self.after_last_sweep) {
            self.stages.retain(|_, stage| !matches!(stage, Stage::AwaitsAnswer(end) if *end < now));
            self.after_last_sweep = self.stages.len();
        }
    }

    /// Returns whether a traced message is for one of our IDs, and forgets the ID if the message
    /// ends it. If the state machine disagrees, its next resend makes the ID known again.
    fn note_received(&mut self, message: &Message) -> bool {
        let [_, Some(id)] = message.comm_ids() else { return false };
        let Some(&stage) = self.stages.get(&id) else { return false };
        let is_last = match message {
            // A copy of our REQ may be refused after another was accepted.
            Message::Reject(reject) => {
                stage != Stage::Established || reject.answered != Answered::Request
            }
            Message::DisconnectReply(_) | Message::SidrReply(_) => stage != Stage::Established,
            _ => false,
        };
        if is_last {
            self.stages.remove(&id);
        }
        true
    }
}

pub(crate) struct TracedPort {
    umad: UmadPort,
    tracer: Arc<Tracer>,
    pub port: KernelPort,
    ids: Mutex<OurIds>,
    /// The traced MADs for us. They do not make the descriptor readable, so whoever calls `offer`
    /// must also call `receive`.
    unread: Mutex<VecDeque<Envelope>>,
}

impl TracedPort {
    pub fn new(umad: UmadPort, tracer: Arc<Tracer>, port: KernelPort) -> io::Result<Self> {
        tracer.select(port)?;
        Ok(Self { umad, tracer, port, ids: Mutex::default(), unread: Mutex::default() })
    }

    /// Keeps a traced MAD for [`receive`](MadPort::receive) if it is for us, and says if it was.
    pub fn offer(&self, record: &Record, tables: &dyn PortTables) -> bool {
        let is_ours =
            CmMad::parse(&record.mad).is_ok_and(|mad| self.ids.lock().note_received(&mad.message));
        let peer = is_ours.then(|| record.peer(tables)).flatten();
        self.unread.lock().extend(peer.map(|peer| Envelope { peer, bytes: record.mad.into() }));
        peer.is_some()
    }

    /// The connections that the peer may have ended unseen. ib_cm answers a DREQ in our place, so
    /// the peer never sends it again.
    pub fn in_doubt(&self, losses: &Losses) -> Vec<CommId> {
        self.ids.lock().stages.keys().copied().filter(|&id| losses.may_end(id)).collect()
    }
}

impl MadPort for TracedPort {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        if let Ok(CmMad { class_version: CLASS_VERSION, message, .. }) = CmMad::parse(&mad.bytes) {
            self.ids.lock().note_sent(Instant::now(), &message);
        }
        self.umad.send(mad)
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        let copied = self.unread.lock().pop_front();
        copied.map_or_else(|| self.umad.receive(), |mad| Ok(Some(mad)))
    }
}

impl AsFd for TracedPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.umad.as_fd()
    }
}

impl Drop for TracedPort {
    fn drop(&mut self) {
        self.tracer.deselect(self.port);
    }
}

#[cfg(test)]
mod tests {
    use ibcm_mad::Qpn;
    use ibcm_mad::cm::{DisconnectRequest, Reject, RejectReason, Rtu};

    use super::*;

    const PEER: CommId = CommId(u32::MAX);

    fn dreq(sender: CommId, receiver: CommId) -> Message {
        let (receiver_qpn, private_data) = (Qpn(5), [0; 220]);
        Message::DisconnectRequest(DisconnectRequest {
            sender,
            receiver,
            receiver_qpn,
            private_data,
        })
    }

    #[test]
    fn an_id_is_ours_until_its_connection_ends_and_no_other_ever_is() {
        let (mut ids, now, id) = (OurIds::default(), Instant::now(), CommId(1));
        ids.note_sent(now, &Message::Rtu(Rtu::new(id, PEER)));
        assert!(!ids.note_received(&dreq(PEER, CommId(2))));
        let late = Reject::new(CommId(0), id, Answered::Request, RejectReason::InvalidServiceId);
        for harmless in
            [Message::Reject(late), Message::DisconnectReply(Rtu::new(PEER, id)), dreq(PEER, id)]
        {
            assert!(ids.note_received(&harmless));
        }
        ids.note_sent(now, &Message::DisconnectReply(Rtu::new(id, PEER)));
        assert!(!ids.note_received(&dreq(PEER, id)));
    }

    #[test]
    fn unanswered_ids_are_forgotten_and_established_ones_are_not() {
        let (mut ids, start) = (OurIds::default(), Instant::now());
        ids.note_sent(start, &Message::Rtu(Rtu::new(CommId(1), PEER)));
        for id in 2..100_000 {
            ids.note_sent(start + Duration::from_secs(id.into()), &dreq(CommId(id), PEER));
        }
        assert!(ids.stages.len() <= MIN_IDS_TO_SWEEP);
        assert!(ids.note_received(&dreq(PEER, CommId(1))));
    }
}
