//! LAP and APR: either end of an established connection loads a new alternate path. `receive`
//! passes both messages here, and `migration` later moves the connection to the path.
//!
//! Both ends must load paths in the same order. When LAPs cross, the end that sent the REQ refuses
//! the other's, and the other end holds the LAP that it got until its own has been answered. That
//! rule is ours: Linux takes a LAP in `cm_lap_handler`, but never sends an APR.

use std::time::Instant;

use ibcm_mad::cm::{
    AdditionalInfo, AlternatePathResponse, AlternatePathStatus, Answered, LoadAlternatePath,
    Message, RequestedPath,
};
use ibcm_mad::{CommId, Mtu, Path, Pkey, Timeout};

use crate::paths::{Alternate, LapState, Laps, PeerLap};
use crate::receive::Outcome;
use crate::{Dropped, Endpoint, Event, Link, State, Via, WrongState};

/// A LAP whose number is up to this far behind the latest is an old copy.
const OLD_LAP_WINDOW: u32 = 1024;

/// The low half of a transaction ID, which numbers a LAP. umad overwrites the high half.
fn number(transaction_id: u64) -> u32 {
    transaction_id as u32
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
        let laps = &mut connection.extra_paths().laps;
        if laps.proposed.is_some() || laps.theirs_in(LapState::Reported).is_some() {
            return Err(busy);
        }
        let number = match laps.our_number {
            Some(last) => last.wrapping_add(1),
            None => self.choices.transaction_id(),
        };
        let laps = self.laps(id);
        (laps.proposed, laps.our_number) = (Some(link), Some(number));
        let lap = LoadAlternatePath {
            sender: id,
            receiver: peer.id,
            receiver_qpn: peer.qpn,
            remote_cm_timeout,
            path: link.for_alternate(),
            private_data: [0; 168],
        };
        self.send_repeatedly(now, id, number.into(), Message::LoadAlternatePath(lap));
        Ok(())
    }

    /// Answers [`Event::AlternateProposed`] with APR: the link for that path, or why not.
    pub fn answer_alternate(
        &mut self,
        _now: Instant,
        id: CommId,
        answer: Result<Link, AlternatePathStatus>,
    ) -> Result<(), WrongState> {
        let extra_paths = self.in_state(id, State::Established)?.extra_paths.as_deref_mut();
        let no_lap = WrongState(State::Established);
        let extra_paths = extra_paths.ok_or(no_lap)?;
        let theirs = extra_paths.laps.theirs_in(LapState::Reported).ok_or(no_lap)?;
        let status = match answer {
            Ok(link) => {
                extra_paths.alternate = Some(Alternate::requested(link, theirs.path.ack_timeout));
                AlternatePathStatus::Loaded
            }
            // Status 0 means "loaded" on the wire, so a refusal must not carry it.
            Err(status) if u8::from(status) == 0 => AlternatePathStatus::Rejected,
            Err(status) => status,
        };
        theirs.progress = LapState::Answered(status);
        let transaction_id = theirs.transaction_id;
        let via = self.connection(id).link.via();
        self.send_apr(id, &via, transaction_id, status);
        Ok(())
    }

    fn laps(&mut self, id: CommId) -> &mut Laps {
        &mut self.connection(id).extra_paths().laps
    }

    fn send_apr(
        &mut self,
        id: CommId,
        via: &Via,
        transaction_id: u64,
        status: AlternatePathStatus,
    ) {
        let apr = AlternatePathResponse {
            sender: id,
            receiver: self.connection(id).peer_id(),
            status,
            info: AdditionalInfo::EMPTY,
            private_data: [0; 148],
        };
        let header = (self.connection(id).class_version, transaction_id);
        self.transmit(*via, header, Message::AlternatePathResponse(apr));
    }

    /// Handles a LAP. A repeat gets the same APR again, or an MRA while it is still unanswered.
    pub(crate) fn on_lap(
        &mut self,
        now: Instant,
        via: &Via,
        transaction_id: u64,
        lap: &LoadAlternatePath,
    ) -> Outcome {
        let (id, path) = (lap.receiver, lap.path);
        let state = self.find(via, id, Some(lap.sender))?;
        if !matches!(state, State::ReplySent | State::Established) {
            return Err(Dropped::Unexpected);
        }
        if self.connection(id).qpn != Some(lap.receiver_qpn) {
            self.send_apr(id, via, transaction_id, AlternatePathStatus::InvalidQpn);
            return Err(Dropped::Unexpected);
        }
        // The peer sends a LAP only when it is established, so its RTU was lost.
        if state == State::ReplySent {
            self.notify(now, id).expect("our reply was sent");
        }
        if let Some(latest) = self.laps(id).theirs {
            let behind = number(latest.transaction_id).wrapping_sub(number(transaction_id));
            // The path counts too: a peer may give all of its LAPs one transaction ID.
            match (behind, latest.progress) {
                (0, LapState::Answered(status)) if latest.path == path => {
                    self.send_apr(id, via, transaction_id, status);
                    return Ok(());
                }
                (0, _) if latest.path == path => {
                    let header = (self.connection(id).class_version, transaction_id);
                    self.transmit(*via, header, self.mra(id, Answered::Other));
                    return Ok(());
                }
                (1..=OLD_LAP_WINDOW, _) => return Err(Dropped::Duplicate),
                // The application has yet to answer an earlier LAP. Its answer must not be applied
                // to this one.
                (_, LapState::Reported) => return Err(Dropped::Unexpected),
                _ => {}
            }
        }
        let crossing = self.laps(id).proposed.is_some();
        let mut progress = LapState::Held;
        if crossing && self.connection(id).active {
            progress = LapState::Answered(AlternatePathStatus::Rejected);
            self.send_apr(id, via, transaction_id, AlternatePathStatus::Rejected);
        }
        self.laps(id).theirs = Some(PeerLap { transaction_id, path, progress });
        if !crossing {
            self.report_held_lap(id);
        }
        Ok(())
    }

    /// Raises [`Event::AlternateProposed`] for the peer's LAP, if one is held.
    fn report_held_lap(&mut self, id: CommId) {
        let Some(theirs) = self.laps(id).theirs_in(LapState::Held) else { return };
        theirs.progress = LapState::Reported;
        let requested = theirs.path;
        let Path { pkey, mtu, .. } = self.connection(id).link.path;
        let back = lap_path_back(&requested, pkey, mtu);
        self.push_event(id, Event::AlternateProposed(back));
    }

    /// Whether an APR or MRA with this transaction ID is for a LAP that still awaits its answer.
    pub(crate) fn awaits_apr(&self, id: CommId, transaction_id: u64) -> bool {
        let connection = &self.connections[&id];
        connection.state == State::Established
            && (connection.unanswered.as_ref())
                .is_some_and(|ours| number(ours.mad.transaction_id) == number(transaction_id))
    }

    pub(crate) fn on_apr(
        &mut self,
        via: &Via,
        transaction_id: u64,
        apr: &AlternatePathResponse,
    ) -> Outcome {
        let id = apr.receiver;
        self.find(via, id, Some(apr.sender))?;
        if !self.awaits_apr(id, transaction_id) {
            return Err(Dropped::Unexpected);
        }
        self.end_lap(id, Some(apr.status));
        Ok(())
    }

    /// Ends our LAP with the status of its APR, or with `None` after a timeout.
    pub(crate) fn end_lap(&mut self, id: CommId, status: Option<AlternatePathStatus>) {
        self.set_deadline(id, None);
        let connection = self.connection(id);
        connection.unanswered = None;
        let event = match (connection.extra_paths().laps.proposed.take(), status) {
            (Some(link), Some(AlternatePathStatus::Loaded)) => {
                connection.extra_paths().alternate = Some(connection.with_ack_timeout(link));
                Event::AlternateLoaded
            }
            _ => Event::AlternateRefused(status),
        };
        self.push_event(id, event);
        self.report_held_lap(id);
    }
}

/// A LAP's path, from its receiver back to its sender. A LAP names no partition and no MTU, so the
/// caller gives the connection's (Linux: `cm_format_path_from_lap`).
pub fn lap_path_back(requested: &RequestedPath, pkey: Pkey, mtu: Mtu) -> Path {
    Path {
        source: requested.remote_gid,
        destination: requested.local_gid,
        source_lid: requested.remote_lid,
        destination_lid: requested.local_lid,
        pkey,
        flow_label: requested.flow_label,
        hop_limit: requested.hop_limit,
        traffic_class: requested.traffic_class,
        service_level: requested.service_level,
        mtu,
        rate: requested.rate,
        packet_lifetime: Timeout::from_exponent(requested.ack_timeout.exponent().saturating_sub(1)),
    }
}
