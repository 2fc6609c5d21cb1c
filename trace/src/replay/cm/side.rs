//! One end of a replayed connection. For each frame that its host sent, it delivers the peer's
//! messages, makes the application's `calls` or fires a timer until our endpoint sends the same
//! kind of message. It then compares the two.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ibcm_cm_core::{Endpoint, Incoming, State};
use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, CmMad, Message};

use super::handshake::{CmFrame, Handshake};
use crate::MIN_RESEND_INTERVAL;
use crate::replay::choices::{PEER, TraceChoices};
use crate::replay::report::{Gaps, Outcome};

/// How far apart two capture points may see one MAD. A repeat within this time that no timer or
/// message explains is taken for the same packet.
const MAX_CAPTURE_SKEW: Duration = Duration::from_secs(1);

pub(super) struct Side<'a> {
    pub cm: Endpoint,
    pub choices: TraceChoices,
    pub now: Instant,
    pub active: bool,
    pub handshake: Option<Handshake<'a>>,
    /// 0 until there is a connection.
    pub id: CommId,
    /// A REQ that awaits the application.
    pub incoming: Option<Incoming>,
    /// The peer's frames that have not arrived yet.
    in_flight: VecDeque<&'a CmFrame>,
    last_received: Option<&'a CmFrame>,
    sent: Vec<&'a CmFrame>,
}

/// The peer's messages that can lead to this one.
fn causes(message: &Message) -> &'static [&'static str] {
    let answering = |answered, other| match answered {
        Answered::Request => &["REQ"][..],
        Answered::Reply => &["MRA", "REP"],
        _ => other,
    };
    match message {
        Message::Reply(_) => &["REQ"],
        Message::Rtu(_) => &["MRA", "REP"],
        Message::Mra(mra) => answering(mra.answered, &["RTU", "LAP"]),
        Message::Reject(reject) => answering(reject.answered, &[]),
        Message::DisconnectRequest(_) => &["MRA", "RTU"],
        Message::DisconnectReply(_) => &["MRA", "RTU", "DREQ"],
        Message::LoadAlternatePath(_) => &["MRA", "RTU", "APR"],
        Message::AlternatePathResponse(_) => &["MRA", "RTU", "LAP", "APR"],
        _ => &[],
    }
}

impl<'a> Side<'a> {
    pub fn new(now: Instant, active: bool, handshake: Option<Handshake<'a>>) -> Self {
        let choices = TraceChoices::new();
        Self {
            cm: Endpoint::new(Box::new(choices.clone())),
            choices,
            now,
            active,
            handshake,
            id: CommId(0),
            incoming: None,
            in_flight: VecDeque::new(),
            last_received: None,
            sent: Vec::new(),
        }
    }

    pub fn state(&self) -> State {
        self.cm.state(self.id)
    }

    pub fn expect(&mut self, frame: &'a CmFrame) {
        self.in_flight.push_back(frame);
    }

    /// Brings our endpoint to send this frame, and compares the two.
    pub fn send(&mut self, frame: &'a CmFrame, gaps: &mut Gaps) -> Outcome {
        let earlier_copy = self.sent.iter().rfind(|earlier| earlier.mad == frame.mad);
        let since_copy = earlier_copy.map(|earlier_copy| frame.time.since(earlier_copy.time));
        let is_resend = self.is_resend(frame);
        self.sent.push(frame);
        let is_copy = since_copy.is_some_and(|since| match is_resend {
            true => since < MIN_RESEND_INTERVAL || self.is_early(frame, since),
            false => since < MAX_CAPTURE_SKEW && self.next_cause(frame).is_none(),
        });
        if is_copy {
            return Ok(());
        }
        let ours = if is_resend { self.await_timer(frame) } else { self.drive_until_sent(frame)? };
        let why = || format!("in state {:?}", self.state());
        let mut ours = ours.ok_or_else(|| frame.location().not_sent(why()))?;
        adopt_free_fields(&mut ours.message, frame, gaps);
        if frame.name() == "LAP" {
            // ibcm numbers its LAPs consecutively, while other CMs may choose any transaction ID.
            ours.transaction_id = frame.mad.transaction_id;
        }
        frame.location().same_mad(&frame.mad, &ours)
    }

    fn is_resend(&self, frame: &CmFrame) -> bool {
        match (&frame.mad.message, self.state()) {
            (Message::Request(_), State::RequestSent)
            | (Message::Reply(_), State::ReplySent)
            | (Message::DisconnectRequest(_), State::DisconnectSent) => true,
            (Message::LoadAlternatePath(_), State::Established) => {
                self.cm.next_deadline().is_some() && self.sent.iter().any(|it| it.mad == frame.mad)
            }
            _ => false,
        }
    }

    /// Whether a frame is an early resend. Those are extra, and use up none of the retries that the
    /// REQ announces.
    fn is_early(&self, frame: &CmFrame, since_copy: Duration) -> bool {
        let interval = self.cm.next_deadline().map(|at| at - self.now).unwrap_or_default();
        let has_mra = self.in_flight.iter().any(|waiting| waiting.name() == "MRA");
        frame.name() != "LAP" && (has_mra || since_copy < interval * 3 / 4)
    }

    /// Advances the clock to the next timer, and returns what that sends. The time in the trace is
    /// not compared, as it is the host's choice.
    fn await_timer(&mut self, frame: &CmFrame) -> Option<CmMad> {
        self.now = self.cm.next_deadline()?;
        self.cm.handle_timers(self.now);
        self.emitted(frame)
    }

    /// Lets messages arrive, one by one, until the endpoint or its application can send `frame`.
    fn drive_until_sent(&mut self, frame: &CmFrame) -> Outcome<Option<CmMad>> {
        loop {
            self.call_for(frame)?;
            if let Some(ours) = self.emitted(frame) {
                return Ok(Some(ours));
            }
            let Some(cause) = self.next_cause(frame).and_then(|at| self.in_flight.remove(at))
            else {
                break;
            };
            self.receive(cause)?;
            if let Some(ours) = self.emitted(frame) {
                return Ok(Some(ours));
            }
        }
        match (&frame.mad.message, self.last_received) {
            // Others may send MRA at once. We send it when the peer repeats itself.
            (Message::Mra(_), Some(last)) => self.receive(last)?,
            // Data stood in for the RTU.
            _ if self.cm.notify(self.now, self.id).is_ok() => self.call_for(frame)?,
            _ => {}
        }
        Ok(self.emitted(frame))
    }

    fn next_cause(&self, frame: &CmFrame) -> Option<usize> {
        let causes = causes(&frame.mad.message);
        self.in_flight.iter().position(|waiting| causes.contains(&waiting.name()))
    }

    /// Drains the endpoint's MADs, and returns the last one of the frame's kind. The others answer
    /// repeats that the host in the trace never received.
    fn emitted(&mut self, frame: &CmFrame) -> Option<CmMad> {
        let all = std::iter::from_fn(|| self.cm.poll_transmit()).map(|transmit| transmit.mad);
        all.filter(|mad| mad.message.name() == frame.name()).last()
    }

    fn receive(&mut self, frame: &'a CmFrame) -> Outcome {
        let before = self.state();
        // Whether a late copy of a REQ is a new request is the host's choice.
        self.cm.forget_requests();
        self.incoming = self.cm.receive(self.now, PEER, &frame.mad.encode());
        self.last_received = Some(frame);
        self.check_effect(frame, before)
    }

    pub fn receive_the_rest(&mut self) -> Outcome {
        while let Some(frame) = self.in_flight.pop_front() {
            self.receive(frame)?;
        }
        Ok(())
    }
}

/// Copies from the trace the fields that ibcm's API cannot set: some timeouts, and some private
/// data and additional information.
fn adopt_free_fields(ours: &mut Message, frame: &CmFrame, gaps: &mut Gaps) {
    const DATA: &str = "private data";
    const INFO: &str = "additional information";
    let at = frame.number;
    match (ours, &frame.mad.message) {
        (Message::Request(ours), Message::Request(trace)) => {
            ours.local_cm_timeout = trace.local_cm_timeout;
            ours.primary.ack_timeout = trace.primary.ack_timeout;
            ours.alternate.ack_timeout = trace.alternate.ack_timeout;
        }
        (Message::Mra(ours), Message::Mra(trace)) => {
            ours.service_timeout = trace.service_timeout;
            gaps.adopt(at, DATA, &mut ours.private_data, trace.private_data);
        }
        // A REJ that gives up has our GUID there.
        (Message::Reject(ours), Message::Reject(trace)) => {
            if ours.info.bytes().is_empty() {
                gaps.adopt(at, INFO, &mut ours.info, trace.info);
            }
            gaps.adopt(at, DATA, &mut ours.private_data, trace.private_data);
        }
        (Message::Rtu(ours), Message::Rtu(trace))
        | (Message::DisconnectReply(ours), Message::DisconnectReply(trace)) => {
            gaps.adopt(at, DATA, &mut ours.private_data, trace.private_data);
        }
        (Message::DisconnectRequest(ours), Message::DisconnectRequest(trace)) => {
            gaps.adopt(at, DATA, &mut ours.private_data, trace.private_data);
        }
        (Message::LoadAlternatePath(ours), Message::LoadAlternatePath(trace)) => {
            ours.remote_cm_timeout = trace.remote_cm_timeout;
            ours.path.ack_timeout = trace.path.ack_timeout;
            gaps.adopt(at, DATA, &mut ours.private_data, trace.private_data);
        }
        (Message::AlternatePathResponse(ours), Message::AlternatePathResponse(trace)) => {
            gaps.adopt(at, INFO, &mut ours.info, trace.info);
            gaps.adopt(at, DATA, &mut ours.private_data, trace.private_data);
        }
        _ => {}
    }
}
