//! Replays an exchange with the subnet administrator (SA). ibcm is only ever the client, so this
//! makes `SaClient` send the captured request, and then feeds it the captured responses.

use std::time::{Duration, Instant};

use ibcm_mad::port::Envelope;
use ibcm_mad::sa::{ClassPortInfo, MemberMask, Method, PathMask, PathRecord, Records};
use ibcm_mad::sa::{SaMad, Status, Trap};
use ibcm_mad::{Gid, Lid, Pkey, ServiceId};
use ibcm_sa_client::{Answer, Class, MemberCall, MemberMethod, PathQuery, SaClient, Settings};

use crate::replay::choices::PEER;
use crate::replay::compare::Location;
use crate::replay::frame::Frame;
use crate::replay::report::{Gaps, Outcome, Stop};

/// The deadline of each call. A trace does not show the real one, so this outlasts every resend.
const TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// What a path query can name, besides how many paths it wants and that they are reversible.
#[derive(Debug, PartialEq)]
struct QueryFields {
    source: Gid,
    destination: Gid,
    pkey: Pkey,
    service_id: ServiceId,
    traffic_class: u8,
    qos_class: u16,
}

impl QueryFields {
    const MASK: PathMask = PathMask::SOURCE
        .union(PathMask::DESTINATION)
        .union(PathMask::PKEY)
        .union(PathMask::SERVICE_ID)
        .union(PathMask::TRAFFIC_CLASS)
        .union(PathMask::QOS_CLASS);

    fn in_query(record: &PathRecord, mask: u64) -> Self {
        fn named<T: Default>(mask: u64, field: PathMask, value: T) -> T {
            if mask & field.bits() == 0 { T::default() } else { value }
        }
        Self {
            source: named(mask, PathMask::SOURCE, record.path.source),
            destination: named(mask, PathMask::DESTINATION, record.path.destination),
            pkey: named(mask, PathMask::PKEY, record.path.pkey),
            service_id: named(mask, PathMask::SERVICE_ID, record.service_id),
            traffic_class: named(mask, PathMask::TRAFFIC_CLASS, record.path.traffic_class),
            qos_class: named(mask, PathMask::QOS_CLASS, record.qos_class),
        }
    }
}

struct Client {
    sa: SaClient<()>,
    now: Instant,
}

fn location(frame: &Frame<SaMad>) -> Location {
    Location { frame: frame.number, message: frame.mad.method.to_string() }
}

pub(crate) fn play(start: Instant, frames: &[Frame<SaMad>], gaps: &mut Gaps) -> Outcome {
    let first = &frames[0];
    if !first.from_initiator {
        return Err(Stop::begins_late(first.mad.method));
    }
    let mut responses = frames.iter().filter(|frame| !frame.from_initiator);
    if first.mad.method == Method::Report {
        let mut client = Client::new(start, &first.mad);
        for frame in responses.clone() {
            client.receive(&first.mad);
            let ours = client.sent().ok_or_else(|| location(frame).not_sent("for this Report"))?;
            location(frame).same_transaction(frame.mad.transaction_id, ours.transaction_id)?;
            compare(frame, &ours, gaps)?;
        }
        return responses.next().map(drop).ok_or_else(|| Stop::ends_early(first.mad.method));
    }
    let (mut client, ours) = Client::for_request(start, first)?;
    compare(first, &ours, gaps)?;
    for frame in frames[1..].iter().filter(|frame| frame.from_initiator) {
        let again = client.resend(&ours).ok_or_else(|| location(frame).not_sent("again"))?;
        compare(frame, &again, gaps)?;
    }
    let is_final = |status: Status| {
        !(status.is_busy() || status.is_redirect() || status == Status::NoResources)
    };
    for frame in responses {
        client.take_response(frame, &ours)?;
        if is_final(frame.mad.status) {
            return client.check_answer(frame);
        }
    }
    Err(Stop::ends_early(first.mad.method))
}

fn compare(frame: &Frame<SaMad>, ours: &SaMad, gaps: &mut Gaps) -> Outcome {
    let (trace, location) = (&frame.mad, location(frame));
    location.same("method", &trace.method, &ours.method)?;
    location.same("status", &trace.status, &ours.status)?;
    match (&trace.records, &ours.records) {
        // The requester chooses which fields to name. Our query must name each of them, with the
        // same value.
        (Records::Paths(asked), Records::Paths(our)) => {
            let known = QueryFields::MASK | PathMask::REVERSIBLE | PathMask::PATH_COUNT;
            if trace.mask & !known.bits() != 0 {
                gaps.skip(frame.number, "ibcm asks for paths by GIDs, P_Key, service and class");
                return Ok(());
            }
            let our = QueryFields::in_query(&our[0], ours.mask & trace.mask);
            location.same("record", &QueryFields::in_query(&asked[0], trace.mask), &our)
        }
        (Records::InformInfo(asked), Records::InformInfo(our)) => {
            let mut our = our[0];
            our.response_time = asked[0].response_time;
            location.same("record", &asked[0], &our)
        }
        _ => {
            location.same("mask", &trace.mask, &ours.mask)?;
            location.same("attribute", &trace.records, &ours.records)
        }
    }
}

impl Client {
    fn new(now: Instant, first: &SaMad) -> Self {
        let mut settings = Settings::default();
        settings.subscribe = matches!(first.records, Records::InformInfo(_));
        settings.key_by_service = first.mask & PathMask::SERVICE_ID.bits() != 0;
        let mut sa = SaClient::new(settings, 0);
        sa.set_port(now, Lid(2), Some(PEER.peer));
        Self { sa, now }
    }

    /// Makes the call that leads to this request, and gives our version of it.
    fn for_request(now: Instant, frame: &Frame<SaMad>) -> Outcome<(Self, SaMad)> {
        let trace = &frame.mad;
        let mut client = Self::new(now, trace);
        let unsupported = |why: &str| Err(Stop::unsupported(frame.number, why));
        let any = PathQuery {
            source: Gid::default(),
            destination: Gid::default(),
            pkey: Pkey::DEFAULT,
            service_id: ServiceId(0),
            class: Class::Traffic(0),
            all: false,
        };
        match (&trace.records, trace.method) {
            (Records::Paths(records), Method::Get | Method::GetTable) => {
                let named = QueryFields::in_query(&records[0], trace.mask);
                let QueryFields { source, destination, pkey, service_id, .. } = named;
                let class = match (named.qos_class, named.traffic_class) {
                    (0, class) => Class::Traffic(class),
                    (class, 0) => Class::Qos(class),
                    _ => return unsupported("ibcm names a QoS class or a traffic class, not both"),
                };
                let all = trace.method == Method::GetTable;
                client.paths(&PathQuery { source, destination, pkey, service_id, class, all });
                if matches!(class, Class::Qos(_)) {
                    let info =
                        ClassPortInfo { capabilities_2: ClassPortInfo::QOS, ..Default::default() };
                    client.answer_next(Status::Success, info);
                }
            }
            (Records::Members(records), Method::Get | Method::Set | Method::Delete) => {
                let method = match trace.method {
                    Method::Get => MemberMethod::Get,
                    Method::Set => MemberMethod::Set,
                    _ => MemberMethod::Delete,
                };
                let mask = MemberMask::from_bits_retain(trace.mask);
                let call = MemberCall { method, record: records[0], mask };
                client.sa.member(now, call, now + TIMEOUT, ());
            }
            // We ask what the SA can do before we name a QoS class.
            (Records::ClassPortInfo(_), Method::Get) => {
                client.paths(&PathQuery { class: Class::Qos(1), ..any });
            }
            // We ask whether a port exists when there is no path to it.
            (Records::Nodes(records), Method::Get)
                if trace.mask == ibcm_mad::sa::NodeRecord::BY_PORT_GUID =>
            {
                let destination = Gid(u128::from(records[0].port_guid.0).to_be_bytes());
                client.paths(&PathQuery { destination, ..any });
                client.answer_next(Status::NoRecords, PathRecord::default());
            }
            // We subscribe with our first path query, and unsubscribe at the end.
            (Records::InformInfo(records), Method::Set) => {
                if !matches!(records[0].trap, Trap::PortUp | Trap::PortDown) {
                    return unsupported("ibcm subscribes only to traps 64 and 65");
                }
                client.paths(&any);
                if !records[0].subscribe {
                    while client.sent().is_some() {}
                    client.sa.shut_down(now);
                }
            }
            (records, method) => {
                let attribute = records.attribute();
                return unsupported(&format!(
                    "ibcm makes no such {method} of attribute {attribute:#06x}"
                ));
            }
        }
        let ours =
            client.sent_like(trace).ok_or_else(|| location(frame).not_sent("for this call"))?;
        Ok((client, ours))
    }

    fn paths(&mut self, query: &PathQuery) {
        _ = self.sa.paths(self.now, query, self.now + TIMEOUT, ());
    }

    fn receive(&mut self, mad: &SaMad) {
        self.sa.receive(self.now, &Envelope { peer: PEER.peer, bytes: mad.encode() });
    }

    fn sent(&mut self) -> Option<SaMad> {
        SaMad::parse(&self.sa.poll_transmit()?.bytes).ok()
    }

    fn sent_like(&mut self, other: &SaMad) -> Option<SaMad> {
        let subject = |mad: &SaMad| match &mad.records {
            Records::InformInfo(records) => Err(records[0].trap),
            records => Ok(records.attribute()),
        };
        std::iter::from_fn(|| self.sent()).filter(|ours| subject(ours) == subject(other)).last()
    }

    /// Stands in for the SA in an earlier exchange, which the trace's request presupposes.
    fn answer_next(&mut self, status: Status, record: impl Into<Records>) {
        if let Some(request) = self.sent() {
            self.receive(&request.response(status, record));
        }
    }

    fn resend(&mut self, request: &SaMad) -> Option<SaMad> {
        if is_unsubscribe(request) {
            return Some(request.clone());
        }
        loop {
            self.now = self.sa.next_deadline()?;
            self.sa.handle_timers(self.now);
            if let Some(again) = self.sent_like(request) {
                return Some(again);
            }
        }
    }

    fn take_response(&mut self, frame: &Frame<SaMad>, request: &SaMad) -> Outcome {
        let dropped = self.sa.counters().dropped;
        self.receive(&SaMad { transaction_id: request.transaction_id, ..frame.mad.clone() });
        if self.sa.counters().dropped == dropped || is_unsubscribe(request) {
            return Ok(());
        }
        let location = location(frame);
        location.same("method", &frame.mad.method, &request.method.response())?;
        location.same("attribute", &frame.mad.records.attribute(), &request.records.attribute())?;
        Err(location.differs("outcome", "an answer", "a dropped MAD"))
    }

    /// Checks that the client's caller gets the SA's records, and none if the SA gave none.
    fn check_answer(&mut self, frame: &Frame<SaMad>) -> Outcome {
        let due = match &frame.mad.records {
            Records::Members(records) => records.first().copied().map(Answer::Member),
            Records::Paths(records) => {
                let real = records.iter().filter(|record| !record.path.destination.is_zero());
                let mut paths: Vec<_> = real.copied().collect();
                paths.sort_by_key(|record| record.preference);
                (!paths.is_empty()).then(|| Answer::Paths(paths.into()))
            }
            _ => return Ok(()),
        };
        let ours = self.sa.poll_answer().and_then(|((), answer)| answer.ok());
        location(frame).same("outcome", &due, &ours)
    }
}

/// Whether a request ends a subscription. ibcm sends that once as it shuts down, and awaits no
/// answer.
fn is_unsubscribe(request: &SaMad) -> bool {
    matches!(&request.records, Records::InformInfo(records) if !records[0].subscribe)
}
