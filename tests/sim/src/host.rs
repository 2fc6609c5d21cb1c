//! One host: a real `cm-core` endpoint, and a model of the application that uses it.
//!
//! The simulation and the search make every call and deliver every CM packet through `Host`, which
//! checks the endpoint's events and MADs after each step.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ibcm_cm_core::{Choices, Endpoint, Event, Incoming, ReadDepths, ResendPolicy, State};
use ibcm_mad::cm::{Answered, Message, RejectReason};
use ibcm_mad::{CommId, Mtu, Qpn};

use crate::check::Checked;
use crate::fabric::{self, Packet, ends};
use crate::session::{Call, QpParams, Session};

/// For this long after a request was refused or closed, a copy of its REQ must not count as new.
const CLOSED_LIFETIME: Duration = Duration::from_secs(30);

/// What came of one step.
#[derive(Default)]
pub struct Output {
    pub packets: Vec<Packet>,
    pub events: Vec<(CommId, Event)>,
    /// Sessions that have entered a state.
    pub entered: Vec<(CommId, State)>,
}

pub struct Host {
    pub number: u8,
    pub endpoint: Endpoint,
    /// The connections that the application has not released.
    pub sessions: BTreeMap<CommId, Session>,
    /// How many connections it has opened since it booted. QPNs are made from this count, so a
    /// rebooted host uses them again and its peers find stale connections.
    pub opened: u32,
    /// It stops listening when it has opened this many.
    pub max_opened: u32,
    /// When it last refused a request or confirmed a disconnect, by the requester and its comm ID.
    pub ended: BTreeMap<(u8, CommId), Instant>,
}

impl Host {
    pub fn boot(number: u8, choices: Box<dyn Choices>) -> Self {
        let endpoint = Endpoint::new(choices);
        Self {
            number,
            endpoint,
            sessions: BTreeMap::new(),
            opened: 0,
            max_opened: u32::MAX,
            ended: BTreeMap::new(),
        }
    }

    pub fn clone_with(&self, choices: Box<dyn Choices>) -> Self {
        Self {
            endpoint: self.endpoint.clone_with(choices),
            sessions: self.sessions.clone(),
            ended: self.ended.clone(),
            ..*self
        }
    }

    /// A quarter of the hosts resend only at the announced interval, as Linux does. The search's
    /// hosts, 0 and 1, both resend early.
    fn resend_policy(&self) -> ResendPolicy {
        if self.number % 4 == 3 { ResendPolicy::Announced } else { ResendPolicy::Early }
    }

    fn next_qpn(&mut self) -> Qpn {
        self.opened += 1;
        Qpn((u32::from(self.number) << 16) + self.opened)
    }

    pub fn connect(
        &mut self,
        now: Instant,
        (to, mtu): (u8, Mtu),
        depths: ReadDepths,
        resends: u8,
    ) -> Checked<Output> {
        let qpn = self.next_qpn();
        let proposal = fabric::proposal(qpn, depths, resends);
        let link = fabric::link(self.number, to, mtu);
        let id = self.endpoint.connect_with(
            now,
            &mut { link },
            &proposal,
            self.resend_policy(),
            ibcm_mad::cm::CLASS_VERSION,
        );
        self.sessions.insert(id, Session::new(true, to, qpn));
        self.collect(now, None, Some(id))
    }

    /// Makes any call in any state. One that the state does not allow must fail and do nothing.
    pub fn call(&mut self, now: Instant, id: CommId, call: Call) -> Checked<Output> {
        let resend_policy = self.resend_policy();
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(Output::default()) };
        let endpoint = &mut self.endpoint;
        let next = session.after_call(call);
        let ends = matches!(
            (call, session.state),
            (Call::Reject | Call::Release, State::RequestReceived | State::ReplySent)
                | (Call::Disconnect | Call::Release, State::DisconnectReceived)
        );
        if let Some(peer) = session.peer.filter(|_| ends && !session.active) {
            self.ended.insert((session.peer_host, peer), now);
        }
        if let (Call::AcceptLess, Some(_), Some(qp_params)) = (call, next, session.qp_params) {
            let depths = ReadDepths {
                responder_resources: qp_params.depths.responder_resources / 2,
                initiator_depth: qp_params.depths.initiator_depth / 2,
            };
            endpoint.set_depths(id, depths).map_err(|error| format!("calls: {error}"))?;
            session.qp_params = Some(QpParams::read(endpoint, id, session.qpn)?);
        }
        let result = match call {
            Call::Accept | Call::AcceptLess => {
                endpoint.accept_with(now, id, &fabric::acceptance(session.qpn), resend_policy)
            }
            Call::Confirm => endpoint.send_rtu(now, id),
            Call::Notify => endpoint.notify(now, id),
            Call::Reject => endpoint.reject(now, id, RejectReason::Consumer, [0; 148]),
            Call::Disconnect => endpoint.disconnect(now, id),
            Call::LoadAlternate => {
                let link = fabric::link(self.number, session.peer_host, Mtu::Bytes4096);
                endpoint.load_alternate(now, id, link)
            }
            Call::Release => {
                endpoint.release(now, id);
                self.sessions.remove(&id);
                return self.collect(now, None, None);
            }
        };
        let state = session.state;
        ensure!(result.is_ok() == next.is_some(), "calls: {call:?} in {state:?} gave {result:?}");
        session.loading_alternate |= call == Call::LoadAlternate && result.is_ok();
        session.state = next.unwrap_or(state);
        let moved = (session.state != state).then_some(id);
        let output = self.collect(now, None, moved)?;
        ensure!(result.is_ok() || output.packets.is_empty(), "calls: a failed {call:?} sent a MAD");
        Ok(output)
    }

    pub fn deliver(&mut self, now: Instant, packet: &Packet) -> Checked<Output> {
        let required = self.required_answer(packet);
        let incoming = self.endpoint.receive(now, fabric::via(packet.from), &packet.bytes);
        let admitted =
            incoming.map(|incoming| self.admit(now, packet.from, incoming)).transpose()?;
        self.check_mra_timeout(now, packet)?;
        let output = self.collect(now, Some(packet), admitted.flatten())?;
        if let Some(required) = required {
            let name = packet.message.name();
            let sent = output.packets.iter().any(|answer| answer.message.name() == required);
            ensure!(sent, "answers: no {required} for a {name}");
        }
        Ok(output)
    }

    /// The state of our live session with a peer's connection.
    fn state_with(&self, host: u8, peer: CommId) -> Option<State> {
        let sessions = self.sessions.values();
        sessions
            .filter(|session| session.peer == Some(peer) && session.peer_host == host)
            .map(|session| session.state)
            .find(|state| !matches!(state, State::TimeWait | State::Idle))
    }

    /// The name of the message with which this packet must be answered, if any. Without that
    /// answer, a peer that lost one message or met a slow application would time out. Linux answers
    /// in `cm_dup_req_handler`, `cm_dup_rep_handler` and `cm_issue_drep`.
    fn required_answer(&self, packet: &Packet) -> Option<&'static str> {
        let (sender, receiver) = ends(&packet.message);
        match (&packet.message, self.state_with(packet.from, sender)) {
            (Message::Request(_), Some(State::RequestReceived))
            | (Message::Reply(_), Some(State::ReplyReceived)) => Some("MRA"),
            (Message::Request(_), Some(State::ReplySent)) => Some("REP"),
            (Message::Reply(_), Some(State::Established)) => Some("RTU"),
            (Message::DisconnectRequest(_), _) => {
                matches!(self.endpoint.state(receiver), State::TimeWait | State::Idle)
                    .then_some("DREP")
            }
            _ => None,
        }
    }

    /// Checks that the first MRA for our REQ or REP puts off the deadline by its service timeout.
    fn check_mra_timeout(&mut self, now: Instant, packet: &Packet) -> Checked {
        let Message::Mra(mra) = &packet.message else { return Ok(()) };
        let Some(session) = self.sessions.get_mut(&mra.receiver) else { return Ok(()) };
        let awaited = matches!(
            (mra.answered, session.state),
            (Answered::Request, State::RequestSent) | (Answered::Reply, State::ReplySent)
        );
        if awaited && !std::mem::replace(&mut session.has_mra, true) {
            let asked = now + mra.service_timeout.duration();
            let deadline = self.endpoint.gives_up_at(mra.receiver);
            ensure!(deadline >= Some(asked), "MRA timeout: an MRA did not put off the deadline");
        }
        Ok(())
    }

    /// Checks that a REQ is really new, and starts a session for it. After `max_opened` connections
    /// it refuses the REQ instead.
    fn admit(&mut self, now: Instant, from: u8, incoming: Incoming) -> Checked<Option<CommId>> {
        let request = incoming.request().clone();
        let existing = self.state_with(from, request.sender);
        ensure!(existing.is_none(), "one ending: a REQ in {existing:?} was taken for a new one");
        let ended = self.ended.get(&(from, request.sender));
        ensure!(
            ended.is_none_or(|&at| now >= at + CLOSED_LIFETIME),
            "one ending: a late REQ was taken for a new one"
        );
        if self.opened == self.max_opened {
            self.ended.insert((from, request.sender), now);
            self.endpoint.refuse(incoming, RejectReason::InvalidServiceId);
            return Ok(None);
        }
        let mut link = fabric::link(self.number, from, request.mtu);
        link.path = request.path_back(&request.primary);
        let id = self.endpoint.admit(incoming, link, None);
        let session = Session::new(false, from, self.next_qpn());
        let qp_params = QpParams::read(&self.endpoint, id, session.qpn)?;
        // Both ends run the same code and could make the same mistake, so this end's attributes are
        // also compared with the REQ's fields.
        let theirs = qp_params.mirrored();
        let ReadDepths { responder_resources, initiator_depth } = theirs.depths;
        ensure!(
            theirs.receive_psn == request.starting_psn,
            "agreement: the first PSN to send is not the REQ's"
        );
        ensure!(
            (responder_resources, initiator_depth)
                == (request.responder_resources, request.initiator_depth),
            "agreement: the read depths are not the REQ's, crossed"
        );
        self.sessions.insert(
            id,
            Session { peer: Some(request.sender), qp_params: Some(qp_params), ..session },
        );
        Ok(Some(id))
    }

    /// Drains the endpoint after a step. `cause` is the packet that it took, and `moved` a session
    /// that the step itself put into a state.
    pub fn collect(
        &mut self,
        now: Instant,
        cause: Option<&Packet>,
        moved: Option<CommId>,
    ) -> Checked<Output> {
        let mut output = Output::default();
        output.entered.extend(moved.map(|id| (id, self.sessions[&id].state)));
        while let Some((id, event)) = self.endpoint.poll_event() {
            output.entered.extend(self.follow(now, id, &event, cause)?.map(|state| (id, state)));
            output.events.push((id, event));
        }
        while let Some(sent) = self.endpoint.poll_transmit() {
            let message = &sent.mad.message;
            let id = ends(message).0;
            let mut qp_params = None;
            if let Some(session) = self.sessions.get_mut(&id) {
                qp_params = session.qp_params;
                // The endpoint sends a DREQ with no call only if a new REQ or REP has shown the
                // connection to be stale.
                if let (Message::DisconnectRequest(_), State::Established) =
                    (message, session.state)
                {
                    let successor = cause.map(|packet| packet.message.name());
                    ensure!(matches!(successor, Some("REQ" | "REP")), "calls: a DREQ unasked for");
                    session.state = State::DisconnectSent;
                    output.entered.push((id, session.state));
                }
            }
            output.packets.push(Packet::new(self.number, sent, qp_params));
        }
        output.entered.iter().try_for_each(|&(id, _)| self.check_state_matches(id))?;
        Ok(output)
    }

    /// Applies an event to its session, and returns the new state if the state has changed.
    fn follow(
        &mut self,
        now: Instant,
        id: CommId,
        event: &Event,
        cause: Option<&Packet>,
    ) -> Checked<Option<State>> {
        let session = (self.sessions.get_mut(&id))
            .ok_or_else(|| format!("one ending: {event:?} came after a release"))?;
        let before = session.state;
        session.follow(event, self.endpoint.state(id))?;
        match event {
            Event::Replied(reply) => session.peer = Some(reply.sender),
            Event::AlternateProposed(_) => {
                let link = fabric::link(self.number, session.peer_host, Mtu::Bytes4096);
                let answered = self.endpoint.answer_alternate(now, id, Ok(link));
                answered.map_err(|error| format!("calls: answering a LAP is {error}"))?;
            }
            _ => {}
        }
        if let (Event::Replied(_) | Event::Established, Some(packet)) = (event, cause) {
            let ours = QpParams::read(&self.endpoint, id, session.qpn)?;
            let theirs = packet.qp_params;
            ensure!(theirs == Some(ours.mirrored()), "agreement: {ours:?} against {theirs:?}");
            session.qp_params = Some(ours);
        }
        Ok((session.state != before).then_some(session.state))
    }

    fn check_state_matches(&self, id: CommId) -> Checked {
        let (known, actual) = (self.sessions[&id].state, self.endpoint.state(id));
        ensure!(known == actual, "one ending: the application is in {known:?}, not {actual:?}");
        Ok(())
    }

    /// Checks that each connection either has a timer or waits for the application, and that an
    /// endpoint with no connections holds nothing else.
    pub fn check_progress(&self) -> Checked {
        use State::*;
        self.sessions.keys().try_for_each(|&id| self.check_state_matches(id))?;
        for snapshot in self.endpoint.snapshots() {
            let state = snapshot.state;
            let waits = matches!(state, RequestSent | ReplySent | DisconnectSent | TimeWait);
            ensure!(snapshot.timed || !waits, "one ending: {state:?} has no timer");
            ensure!(
                waits || self.sessions.contains_key(&snapshot.id),
                "no leak: {state:?} is kept"
            );
        }
        let is_clean = self.endpoint.connection_count() > 0 || self.endpoint.is_empty();
        ensure!(is_clean, "no leak: a peer key or a timer outlives its connection");
        Ok(())
    }
}
