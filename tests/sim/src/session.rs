//! What an application knows of one connection, from its own calls and its events alone.
//!
//! This is a second, simpler state machine. `Host` checks that the real one agrees with it.

use ibcm_cm_core::{Endpoint, Event, ReadDepths, State};
use ibcm_mad::{CommId, Mtu, Psn, QpState, Qpn};

use crate::check::Checked;

/// A call that the application makes on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Accept,
    /// Accepts with half of the read depths on offer.
    AcceptLess,
    /// Sends the RTU.
    Confirm,
    /// Reports that data has arrived before the RTU, as `rdma_notify` does.
    Notify,
    Reject,
    Disconnect,
    LoadAlternate,
    Release,
}

/// What a queue pair is given on its way to RTS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpParams {
    pub qpn: Qpn,
    pub peer_qpn: Qpn,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub mtu: Mtu,
    pub depths: ReadDepths,
}

impl QpParams {
    pub fn read(endpoint: &Endpoint, id: CommId, qpn: Qpn) -> Checked<Self> {
        let read = || {
            let receiving = endpoint.qp_attributes(id, QpState::ReadyToReceive).ok()?;
            let sending = endpoint.qp_attributes(id, QpState::ReadyToSend).ok()?;
            Some(Self {
                qpn,
                peer_qpn: receiving.peer_qpn?,
                send_psn: sending.send_psn?,
                receive_psn: receiving.receive_psn?,
                mtu: receiving.mtu?,
                depths: ReadDepths {
                    responder_resources: receiving.responder_resources?,
                    initiator_depth: sending.initiator_depth?,
                },
            })
        };
        read().ok_or_else(|| "agreement: a queue pair's attributes are incomplete".to_owned())
    }

    /// The parameters that the other end's queue pair must have.
    pub fn mirrored(self) -> Self {
        Self {
            qpn: self.peer_qpn,
            peer_qpn: self.qpn,
            send_psn: self.receive_psn,
            receive_psn: self.send_psn,
            mtu: self.mtu,
            depths: ReadDepths {
                responder_resources: self.depths.initiator_depth,
                initiator_depth: self.depths.responder_resources,
            },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub state: State,
    pub active: bool,
    pub peer_host: u8,
    pub peer: Option<CommId>,
    pub qpn: Qpn,
    pub qp_params: Option<QpParams>,
    /// An MRA has come for our REQ or REP.
    pub has_mra: bool,
    pub loading_alternate: bool,
}

impl Session {
    pub fn new(active: bool, peer_host: u8, qpn: Qpn) -> Self {
        Self {
            state: if active { State::RequestSent } else { State::RequestReceived },
            active,
            peer_host,
            peer: None,
            qpn,
            qp_params: None,
            has_mra: false,
            loading_alternate: false,
        }
    }

    /// The state after a call, or `None` if this state does not allow the call. A release gives
    /// `Idle`, although it removes the session.
    pub fn after_call(&self, call: Call) -> Option<State> {
        use State::*;
        Some(match (call, self.state) {
            (Call::Accept | Call::AcceptLess, RequestReceived) => ReplySent,
            (Call::Confirm, ReplyReceived) => Established,
            // The state changes only with the `Established` event that follows.
            (Call::Notify, ReplySent) => ReplySent,
            (Call::Reject, RequestReceived | ReplyReceived) | (Call::Release, _) => Idle,
            (Call::Reject, ReplySent) | (Call::Disconnect, DisconnectReceived) => TimeWait,
            (Call::Disconnect, Established) => DisconnectSent,
            (Call::LoadAlternate, Established) if !self.loading_alternate => Established,
            _ => return None,
        })
    }

    /// Applies an event, and fails if no operation that it could end is under way. `actual` is the
    /// endpoint's state, which tells whether a REJ has led to time-wait.
    pub fn follow(&mut self, event: &Event, actual: State) -> Checked {
        use State::*;
        self.state =
            match (event, self.state) {
                (Event::Replied(_), RequestSent) => ReplyReceived,
                (Event::Established, ReplySent) => Established,
                (Event::TimedOut, RequestSent | ReplySent) | (Event::TimeWaitOver, TimeWait) => {
                    Idle
                }
                (Event::Rejected(_), state)
                    if !matches!(state, DisconnectReceived | TimeWait | Idle) =>
                {
                    if actual == TimeWait { TimeWait } else { Idle }
                }
                (Event::DisconnectRequested, ReplySent | Established | DisconnectSent) => {
                    DisconnectReceived
                }
                (Event::Disconnected, DisconnectSent | DisconnectReceived) => TimeWait,
                (Event::AlternateProposed(_), Established) => Established,
                (Event::AlternateLoaded | Event::AlternateRefused(_), Established)
                    if self.loading_alternate =>
                {
                    self.loading_alternate = false;
                    Established
                }
                (_, state) => return Err(format!("one ending: {event:?} came in {state:?}")),
            };
        Ok(())
    }
}
