//! Says in words what went wrong in a conversation.
//!
//! Each check compares a message with its resends and with the peer's answers, and may give a
//! [`Finding`]. `losses` says which packets were lost between two capture points.

use std::time::Duration;

use ibcm_mad::cm::{
    AlternatePathStatus, Answered, BESIDE_KERNEL_VERSION, Message, Reject, RejectReason, SidrStatus,
};
use ibcm_mad::sa::{Method, Records, SaMad, Status};

use crate::content::{Content, Header, unpadded};
use crate::conversation::Kind;
use crate::summary::{Attribute, Private, Span};
use crate::{Conversation, FrameNumber, losses, nvme};

/// An application that takes longer to answer is called slow, even with no MRA.
const SLOW: Duration = Duration::from_secs(1);

/// No CM resends this soon, so the same bytes again within it are one MAD that was captured twice.
pub const MIN_RESEND_INTERVAL: Duration = Duration::from_millis(1);

/// Something that went wrong, or that the capture lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The frame in which it shows.
    pub frame: FrameNumber,
    /// `lost`, `unanswered`, `resent`, `rejected`, `stale`, `slow`, `mismatch`, `sa_error`,
    /// `malformed` or `partial`.
    pub kind: &'static str,
    /// A sentence, in which a peer's bytes are escaped.
    pub text: String,
    /// If the kind is `lost`, the message's name and how many of its copies were lost.
    pub lost: Option<(&'static str, usize)>,
}

/// The kind and the text of a finding, if a check has one.
type Found = Option<(&'static str, String)>;

/// What happened in a conversation.
pub struct Diagnosis<'a> {
    pub(crate) conversation: &'a Conversation,
    pub(crate) contents: Vec<Content>,
    /// Whether each entry was lost. This is known only with several capture points.
    losses: Option<Vec<bool>>,
}

impl Conversation {
    /// Works out what its MADs mean, and which were lost.
    pub fn diagnose(&self) -> Diagnosis<'_> {
        let contents: Vec<Content> = self.entries.iter().map(|entry| self.content(entry)).collect();
        let losses = losses::find(&self.entries, &contents);
        Diagnosis { conversation: self, contents, losses }
    }
}

fn awaits_answer(content: &Content) -> bool {
    match content {
        Content::Cm(mad) => !answers(&mad.message).is_empty(),
        Content::Sa(mad) => !mad.method.is_response(),
        _ => false,
    }
}

/// The messages that settle this one, if it awaits any.
fn answers(message: &Message) -> &'static [&'static str] {
    match message {
        Message::Request(_) => &["REP", "REJ"],
        Message::Reply(_) => &["RTU", "REJ", "DREQ"],
        Message::DisconnectRequest(_) => &["DREP", "DREQ"],
        Message::SidrRequest(_) => &["SIDR_REP"],
        Message::LoadAlternatePath(_) => &["APR", "DREQ"],
        _ => &[],
    }
}

/// Each check looks at the entry `at`, which repeats no other.
impl Diagnosis<'_> {
    /// What went wrong, in the order of the frames.
    pub fn findings(&self) -> Vec<Finding> {
        let (mut findings, entries) = (Vec::new(), &self.conversation.entries);
        for at in (0..entries.len()).filter(|at| entries[*at].repeats.is_none()) {
            findings.extend(self.lost(at));
            let checks = [
                Self::partial,
                Self::mismatch,
                Self::resent,
                Self::unanswered,
                Self::slow,
                Self::refusal,
            ];
            for check in checks {
                if let Some((kind, text)) = check(self, at) {
                    findings.push(Finding { frame: self.frame(at), kind, text, lost: None });
                }
            }
        }
        if self.conversation.is_cut {
            let text =
                "shown before its end to save memory; any later MADs get a new number".into();
            findings.push(Finding {
                frame: self.frame(entries.len() - 1),
                kind: "partial",
                text,
                lost: None,
            });
        }
        findings
    }

    pub(crate) fn is_lost(&self, at: usize) -> bool {
        self.losses.as_ref().is_some_and(|losses| losses[at])
    }

    /// Whether the MADs have times, which those of a hex dump may lack.
    pub(crate) fn is_timed(&self) -> bool {
        let first = self.conversation.entries[0].captured.time;
        self.conversation.mads().any(|mad| mad.time != first)
    }

    fn side(&self, at: usize) -> usize {
        self.conversation.entries[at].side
    }

    fn frame(&self, at: usize) -> FrameNumber {
        self.conversation.entries[at].captured.number()
    }

    fn between(&self, earlier: usize, later: usize) -> Duration {
        let time = |at: usize| self.conversation.entries[at].captured.time;
        time(later).since(time(earlier))
    }

    fn who(&self, side: usize) -> String {
        match self.conversation.ends {
            [left, right] if left == right => ["the requester", "the responder"][side].into(),
            ends => ends[side].to_string(),
        }
    }

    /// The entry and its resends.
    fn copies(&self, at: usize) -> impl Iterator<Item = usize> {
        let entries = &self.conversation.entries;
        let is_copy = move |index: &usize| entries[*index].repeats == Some(at as u16);
        [at].into_iter().chain((at..entries.len()).filter(is_copy))
    }

    fn peer_entries(&self, at: usize) -> impl Iterator<Item = usize> {
        (0..self.contents.len()).filter(move |other| self.side(*other) != self.side(at))
    }

    fn answer(&self, at: usize) -> Option<usize> {
        let names = self.contents[at].message().map(answers);
        let settles =
            |other: usize| names.is_none_or(|it| it.contains(&self.contents[other].name()));
        // Two DREQs that cross settle each other.
        let crosses = |other: usize| self.contents[other].name() == self.contents[at].name();
        self.peer_entries(at).find(|other| settles(*other) && (*other > at || crosses(*other)))
    }

    fn mra(&self, at: usize) -> Option<usize> {
        let about = match self.contents[at].message()? {
            Message::Request(_) => Answered::Request,
            Message::Reply(_) => Answered::Reply,
            Message::LoadAlternatePath(_) => Answered::Other,
            _ => return None,
        };
        self.peer_entries(at).find(|other| {
            matches!(self.contents[*other].message(), Some(Message::Mra(it)) if it.answered == about)
        })
    }

    fn lost(&self, at: usize) -> Option<Finding> {
        self.losses.as_ref()?;
        let lost: Vec<usize> = self.copies(at).filter(|copy| self.is_lost(*copy)).collect();
        let (frame, name) = (self.frame(*lost.first()?), self.contents[at].name());
        let what = match self.copies(at).count() {
            1 => name.into(),
            sent => format!("{} of {sent} copies of {name}", lost.len()),
        };
        let [sender, receiver] = [self.side(at), 1 - self.side(at)].map(|side| self.who(side));
        let text = format!("{what} left {sender} and never reached {receiver}");
        Some(Finding { frame, kind: "lost", text, lost: Some((name, lost.len())) })
    }

    fn partial(&self, at: usize) -> Found {
        if let Content::Transfer { whole: Some(Err(segment)), .. } = self.contents[at] {
            return Some(("partial", format!("segment {segment} of this table is missing")));
        }
        let name = self.contents[at].name();
        let is_opening = match self.conversation.kind {
            Kind::Connection | Kind::Lookup => matches!(name, "REQ" | "SIDR_REQ"),
            Kind::Query | Kind::Report => awaits_answer(&self.contents[at]),
            Kind::Other(_) => true,
        };
        (at == 0 && !is_opening)
            .then(|| ("partial", format!("what came before this {name} is not shown")))
    }

    fn mismatch(&self, at: usize) -> Found {
        let message = self.contents[at].message()?;
        let (name, side) = (message.name(), self.side(at));
        let wrong = |what: String, owner, right: String| {
            Some((
                "mismatch",
                format!("{name} names {what}, but that of {} is {right}", self.who(owner)),
            ))
        };
        let is_refusal = matches!(message, Message::Reject(it) if it.answered == Answered::Request);
        for (id, owner) in message.comm_ids().into_iter().zip([side, 1 - side]) {
            if let (Some(id), Some(known)) = (id, self.conversation.ids[owner])
                && id != known
                && !(is_refusal && owner == side)
            {
                return wrong(format!("comm ID {id}"), owner, known.to_string());
            }
        }
        let named = match message {
            Message::DisconnectRequest(it) => it.receiver_qpn,
            Message::LoadAlternatePath(it) => it.receiver_qpn,
            _ => return None,
        };
        let known =
            self.peer_entries(at).find_map(|other| match self.contents[other].message()? {
                Message::Request(it) => Some(it.qpn),
                // An XRC REP has its QPN in the field of the EE context.
                Message::Reply(it) if it.eecn != named.0 || named.0 == 0 => Some(it.qpn),
                _ => None,
            });
        wrong(format!("QP {named}"), 1 - side, known.filter(|it| *it != named)?.to_string())
    }

    fn resent(&self, at: usize) -> Found {
        let entries = &self.conversation.entries;
        self.copies(at).nth(1)?;
        let observation = |at: usize| entries[at].captured.observation;
        // A known loss already explains the resends. If both hosts recorded the message and nothing
        // was lost, the resends were harmless.
        let is_at_hosts = entries[at].is_at_both_hosts;
        if self.losses.as_ref().is_some_and(|losses| is_at_hosts || losses.contains(&true)) {
            return None;
        }
        let pairs = self.copies(at).zip(self.copies(at).skip(1));
        let resends = pairs.filter(|&(earlier, later)| {
            observation(earlier).packet_id != observation(later).packet_id
                || self.between(earlier, later) >= MIN_RESEND_INTERVAL
                || !self.is_timed()
        });
        let (before_last, (_, last)) =
            resends.enumerate().last().filter(|_| awaits_answer(&self.contents[at]))?;
        let (name, sender) = (self.contents[at].name(), self.who(self.side(at)));
        let times = match before_last + 1 {
            1 => "once".into(),
            more => format!("{more} times"),
        };
        let mut text = format!("{sender} resent {name} {times}");
        if self.is_timed() {
            text += &format!(" in {}", Span(self.between(at, last)));
        }
        match self.answer(at).map(|answer| (answer, self.contents[answer].name())) {
            Some((answer, what)) if answer < last => {
                text += &format!(": the {what} of frame {} was lost or late", self.frame(answer));
            }
            Some((_, what)) if self.mra(at).is_none() => {
                text += &format!(": it or its {what} was lost");
            }
            _ => {}
        }
        Some(("resent", text))
    }

    fn unanswered(&self, at: usize) -> Found {
        if !awaits_answer(&self.contents[at]) || self.answer(at).is_some() {
            return None;
        }
        let (name, peer) = (self.contents[at].name(), self.who(1 - self.side(at)));
        if name == "REQ" && self.contents.iter().any(|it| matches!(it.name(), "REP" | "RTU")) {
            return Some(("partial", "the REP to this REQ is missing, or out of order".into()));
        }
        let header = Header::of(&self.conversation.entries[at].captured.bytes);
        let hint = match name {
            _ if self.conversation.is_cut => " so far",
            _ if self.mra(at).is_some() => " but for an MRA: its application did not decide",
            "REQ" | "SIDR_REQ" if header.class_version == BESIDE_KERNEL_VERSION => {
                ": it has ibcm's own class version, which Linux's CM never answers"
            }
            "REQ" | "SIDR_REQ" if self.losses.is_none() && self.frame(at).file > 0 => {
                ": only one file has it, so it never reached any other capture that ran then"
            }
            "REQ" | "SIDR_REQ" => ": it is out of reach, runs no CM, or has a full backlog",
            "REP" => ": no RTU is in the capture",
            _ => "",
        };
        Some(("unanswered", format!("{name} went unanswered by {peer}{hint}")))
    }

    fn slow(&self, at: usize) -> Found {
        let (what, action) = match &self.contents[at] {
            Content::Cm(mad) => match mad.message {
                Message::Request(_) | Message::SidrRequest(_) => ("accept", "answer the request"),
                Message::Reply(_) => ("confirmation", "answer the REP"),
                Message::DisconnectRequest(_) => ("disconnect", "answer the DREQ"),
                Message::LoadAlternatePath(_) => ("answer", "answer the LAP"),
                _ => return None,
            },
            Content::Sa(mad) if !mad.method.is_response() => ("answer", "answer the request"),
            _ => return None,
        };
        let mra = self.mra(at);
        if mra.is_none() && self.between(at, self.contents.len() - 1) < SLOW {
            return None;
        }
        let answer = self.answer(at).filter(|it| self.contents[*it].name() != "DREQ")?;
        // With no MRA, the earlier copies may never have arrived.
        let last_copy = self.copies(at).take_while(|copy| *copy < answer).last()?;
        let delay = self.between(if mra.is_some() { at } else { last_copy }, answer);
        if mra.is_none() && (delay < SLOW || self.copies(answer).any(|copy| self.is_lost(copy))) {
            return None;
        }
        let what = if self.refusal(answer).is_some() { "refusal" } else { what };
        let how = if mra.is_some() { ", and asked for time with an MRA" } else { "" };
        let (peer, delay) = (self.who(1 - self.side(at)), Span(delay));
        Some(("slow", format!("slow {what}: {peer} took {delay} to {action}{how}")))
    }

    fn refusal(&self, at: usize) -> Found {
        let sender = || self.who(self.side(at));
        let is_continued = self.conversation.continued_as.is_some();
        let message = match &self.contents[at] {
            Content::Cm(mad) if is_continued && mad.class_version != BESIDE_KERNEL_VERSION => {
                return None;
            }
            Content::Cm(mad) => &mad.message,
            Content::Sa(mad) => return sa_error(mad).map(|text| ("sa_error", text)),
            Content::Malformed(error) => return Some(("malformed", format!("malformed: {error}"))),
            Content::Transfer { name: "RMPP_STOP" | "RMPP_ABORT", .. } => {
                return Some(("sa_error", format!("{} broke off the transfer", sender())));
            }
            Content::Transfer { .. } | Content::Foreign => return None,
        };
        let text = match message {
            Message::Reject(it) => return Some(self.rejection(&sender(), it)),
            Message::SidrReply(it) if it.status != SidrStatus::Success => {
                let is_absent = it.status == SidrStatus::Unsupported;
                let hint = if is_absent { "; nothing listens on that port" } else { "" };
                let (status, data_text) = (u8::from(it.status), data_text(&it.private_data));
                format!(
                    "{} rejected the lookup with status {status}, {}{hint}{data_text}",
                    sender(),
                    it.status
                )
            }
            Message::AlternatePathResponse(it) if it.status != AlternatePathStatus::Loaded => {
                format!("{} rejected the alternate path: {}", sender(), it.status)
            }
            _ => return None,
        };
        Some(("rejected", text))
    }

    fn rejection(&self, sender: &str, reject: &Reject) -> (&'static str, String) {
        let hint = match reject.reason {
            RejectReason::InvalidServiceId => "; nothing listens on that port",
            RejectReason::Consumer => "; the application refused, or closed without accepting",
            RejectReason::Timeout => "; it gave up waiting",
            RejectReason::StaleConnection => {
                "; it still has an earlier connection to that QP, as after its peer restarts"
            }
            RejectReason::InvalidMtu => "; its port has a smaller MTU",
            RejectReason::InvalidGid => "; its port does not have that address",
            _ => "",
        };
        let is_on_nvme_port = matches!(self.contents[0].message(),
            Some(Message::Request(request)) if request.service_id.port() == nvme::PORT);
        let data = &reject.private_data;
        let data_text = match nvme::refusal(data)
            .filter(|_| reject.reason == RejectReason::Consumer)
        {
            Some(reason) if is_on_nvme_port => format!("; NVMe-oF status {}, {reason}", data[2]),
            Some(reason) => format!("{}, which in NVMe-oF means {reason}", data_text(data)),
            None => data_text(data),
        };
        let kind =
            if reject.reason == RejectReason::StaleConnection { "stale" } else { "rejected" };
        let (number, reason) = (u16::from(reject.reason), reject.reason);
        (
            kind,
            format!(
                "{sender} rejected the connection with reason {number}, {reason}{hint}{data_text}"
            ),
        )
    }
}

fn data_text(data: &[u8]) -> String {
    if unpadded(data).is_empty() {
        String::new()
    } else {
        format!("; private data {}", Private(data))
    }
}

fn sa_error(mad: &SaMad) -> Option<String> {
    if mad.status == Status::Success {
        let is_empty = matches!(&mad.records, Records::Paths(paths) if paths.is_empty());
        return is_empty.then(|| "the SA knows no such path: its table is empty".into());
    }
    let hint = match (&mad.records, mad.status, mad.method) {
        (Records::Paths(_), Status::NoRecords, _) => {
            "; the port is down or unknown, or the two share no partition"
        }
        (Records::Members(_), Status::TooFewComponents, _) => {
            "; the group does not exist, and the join says too little to create it"
        }
        (Records::Members(_), Status::InvalidRequest, Method::DeleteResponse) => {
            "; the port may not be a member"
        }
        _ => "",
    };
    let (attribute, code) = (Attribute(mad.records.attribute()), u16::from(mad.status));
    Some(format!("SA error {code:#06x} for {attribute}: {}{hint}", mad.status))
}
