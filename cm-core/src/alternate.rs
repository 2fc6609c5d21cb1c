//! LAP and APR: either end of an established connection loads a new alternate path.
//!
//! Both ends must load paths in the same order. When LAPs cross, the end that sent the REQ refuses
//! the other's, and the other end holds the LAP that it got until its own has been answered.

use std::time::Instant;

use ibcm_mad::cm::{
    AdditionalInfo, AlternatePathResponse, AlternatePathStatus, Answered, LoadAlternatePath,
    Message, RequestedPath,
};
use ibcm_mad::{CommId, Path, Timeout};

use crate::paths::Alternate;
use crate::receive::Outcome;
use crate::{Dropped, Endpoint, Event, Link, State, Via, WrongState};

/// A LAP whose number is up to this far behind the latest has been overtaken by it.
const OVERTAKEN_WITHIN: u32 = 1024;

/// The latest LAP of each end.
#[derive(Clone, Default)]
pub(crate) struct Exchanges {
    /// What ours proposes, until it is answered.
    pub proposed: Option<Link>,
    /// Our transaction IDs count up, so that the peer can tell a late LAP from a new one.
    our_number: Option<u32>,
    theirs: Option<PeerProposal>,
}

#[derive(Clone, Copy)]
struct PeerProposal {
    transaction_id: u64,
    path: RequestedPath,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Held,
    Reported,
    Answered(AlternatePathStatus),
}

/// The half of a transaction ID that umad leaves alone.
fn number(transaction_id: u64) -> u32 {
    transaction_id as u32
}

impl Exchanges {
    fn theirs_at(&mut self, progress: Progress) -> Option<&mut PeerProposal> {
        self.theirs.as_mut().filter(|theirs| theirs.progress == progress)
    }
}

impl Endpoint {
    /// Sends LAP, for a path that carries the connection's MTU. It fails while a LAP of either end
    /// awaits its answer. [`Event::AlternateLoaded`] or [`Event::AlternateRefused`] follows, unless
    /// the connection ends first.
    pub fn load_alternate(
        &mut self,
        now: Instant,
        id: CommId,
        link: Link,
    ) -> Result<(), WrongState> {
        let busy = WrongState(State::Established);
        let connection = self.in_state(id, State::Established)?;
        let (peer, remote_cm_timeout) = (connection.peer.ok_or(busy)?, connection.cm_timeout);
        let exchanges = &mut connection.more().exchanges;
        if exchanges.proposed.is_some() || exchanges.theirs_at(Progress::Reported).is_some() {
            return Err(busy);
        }
        let number = match exchanges.our_number {
            Some(last) => last.wrapping_add(1),
            None => self.choices.transaction_id(),
        };
        let exchanges = self.exchanges(id);
        (exchanges.proposed, exchanges.our_number) = (Some(link), Some(number));
        let proposal = LoadAlternatePath {
            sender: id,
            receiver: peer.id,
            receiver_qpn: peer.qpn,
            remote_cm_timeout,
            path: link.described_as_alternate(),
            private_data: [0; 168],
        };
        self.send_repeatedly(now, id, number.into(), Message::LoadAlternatePath(proposal));
        Ok(())
    }

    /// Answers [`Event::AlternateProposed`] with APR: the link for that path, or why not.
    pub fn answer_alternate(
        &mut self,
        _now: Instant,
        id: CommId,
        answer: Result<Link, AlternatePathStatus>,
    ) -> Result<(), WrongState> {
        let more = self.in_state(id, State::Established)?.more.as_deref_mut();
        let unasked = WrongState(State::Established);
        let more = more.ok_or(unasked)?;
        let theirs = more.exchanges.theirs_at(Progress::Reported).ok_or(unasked)?;
        let status = match answer {
            Ok(link) => {
                more.alternate = Some(Alternate::described(link, theirs.path.ack_timeout));
                AlternatePathStatus::Loaded
            }
            // A refusal must not read as consent.
            Err(status) if u8::from(status) == 0 => AlternatePathStatus::Rejected,
            Err(status) => status,
        };
        theirs.progress = Progress::Answered(status);
        let transaction_id = theirs.transaction_id;
        let via = self.connection(id).link.via();
        self.respond(id, &via, transaction_id, status);
        Ok(())
    }

    fn exchanges(&mut self, id: CommId) -> &mut Exchanges {
        &mut self.connection(id).more().exchanges
    }

    fn respond(&mut self, id: CommId, via: &Via, transaction_id: u64, status: AlternatePathStatus) {
        let response = AlternatePathResponse {
            sender: id,
            receiver: self.connection(id).peer_id(),
            status,
            info: AdditionalInfo::EMPTY,
            private_data: [0; 148],
        };
        self.transmit(*via, transaction_id, Message::AlternatePathResponse(response));
    }

    pub(crate) fn on_load_alternate(
        &mut self,
        now: Instant,
        via: &Via,
        transaction_id: u64,
        proposal: &LoadAlternatePath,
    ) -> Outcome {
        let (id, path) = (proposal.receiver, proposal.path);
        let state = self.find(via, id, Some(proposal.sender))?;
        if !matches!(state, State::ReplySent | State::Established) {
            return Err(Dropped::Unexpected);
        }
        if self.connection(id).qpn != Some(proposal.receiver_qpn) {
            self.respond(id, via, transaction_id, AlternatePathStatus::InvalidQpn);
            return Err(Dropped::Unexpected);
        }
        if state == State::ReplySent {
            self.notify(now, id).expect("our reply was sent");
        }
        if let Some(latest) = self.exchanges(id).theirs {
            let behind = number(latest.transaction_id).wrapping_sub(number(transaction_id));
            // The path counts too: a peer may give all of its LAPs one transaction ID.
            match (behind, latest.progress) {
                (0, Progress::Answered(status)) if latest.path == path => {
                    self.respond(id, via, transaction_id, status);
                    return Ok(());
                }
                (0, _) if latest.path == path => {
                    let receipt = self.receipt(id, Answered::Other);
                    self.transmit(*via, transaction_id, receipt);
                    return Ok(());
                }
                (1..=OVERTAKEN_WITHIN, _) => return Err(Dropped::Duplicate),
                // The application's answer will be meant for the earlier one.
                (_, Progress::Reported) => return Err(Dropped::Unexpected),
                _ => {}
            }
        }
        let crossing = self.exchanges(id).proposed.is_some();
        let mut progress = Progress::Held;
        if crossing && self.connection(id).active {
            progress = Progress::Answered(AlternatePathStatus::Rejected);
            self.respond(id, via, transaction_id, AlternatePathStatus::Rejected);
        }
        self.exchanges(id).theirs = Some(PeerProposal { transaction_id, path, progress });
        if !crossing {
            self.report_held_proposal(id);
        }
        Ok(())
    }

    fn report_held_proposal(&mut self, id: CommId) {
        let Some(theirs) = self.exchanges(id).theirs_at(Progress::Held) else { return };
        theirs.progress = Progress::Reported;
        let described = theirs.path;
        let back = path_back(&described, &self.connection(id).link.path);
        self.report(id, Event::AlternateProposed(back));
    }

    /// Whether an APR or MRA with this transaction ID is for a LAP that still awaits its answer.
    pub(crate) fn awaits_response(&self, id: CommId, transaction_id: u64) -> bool {
        let connection = &self.connections[&id];
        connection.state == State::Established
            && (connection.unanswered.as_ref())
                .is_some_and(|ours| number(ours.mad.transaction_id) == number(transaction_id))
    }

    pub(crate) fn on_alternate_response(
        &mut self,
        via: &Via,
        transaction_id: u64,
        response: &AlternatePathResponse,
    ) -> Outcome {
        let id = response.receiver;
        self.find(via, id, Some(response.sender))?;
        if !self.awaits_response(id, transaction_id) {
            return Err(Dropped::Unexpected);
        }
        self.end_proposal(id, Some(response.status));
        Ok(())
    }

    /// Our LAP has its answer, or never will.
    pub(crate) fn end_proposal(&mut self, id: CommId, status: Option<AlternatePathStatus>) {
        self.set_deadline(id, None);
        let connection = self.connection(id);
        connection.unanswered = None;
        let event = match (connection.more().exchanges.proposed.take(), status) {
            (Some(link), Some(AlternatePathStatus::Loaded)) => {
                connection.more().alternate = Some(connection.with_ack_timeout(link));
                Event::AlternateLoaded
            }
            _ => Event::AlternateRefused(status),
        };
        self.report(id, event);
        self.report_held_proposal(id);
    }
}

/// A LAP's path, from its receiver back to its sender. It names no partition and no MTU.
fn path_back(described: &RequestedPath, primary: &Path) -> Path {
    Path {
        source: described.remote_gid,
        destination: described.local_gid,
        source_lid: described.remote_lid,
        destination_lid: described.local_lid,
        pkey: primary.pkey,
        flow_label: described.flow_label,
        hop_limit: described.hop_limit,
        traffic_class: described.traffic_class,
        service_level: described.service_level,
        mtu: primary.mtu,
        rate: described.rate,
        packet_lifetime: Timeout::from_exponent(described.ack_timeout.exponent().saturating_sub(1)),
    }
}
