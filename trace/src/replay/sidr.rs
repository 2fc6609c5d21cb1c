//! Replays the lookup of a datagram service (SIDR), with one `ibcm_sidr::Lookups` as the client and
//! another as the server.

use std::time::{Duration, Instant};

use ibcm_cm_core::CountingChoices;
use ibcm_mad::cm::{CmMad, Message, SidrReply, SidrRequest};
use ibcm_sidr::{Answer, Event, LookupParams, Lookups};

use crate::replay::choices::{PEER, low_half};
use crate::replay::frame::Frame;
use crate::replay::report::{Gaps, Outcome, Stop};

pub(crate) fn play(start: Instant, frames: &[Frame<CmMad>], gaps: &mut Gaps) -> Outcome {
    let first = &frames[0];
    let Message::SidrRequest(request) = &first.mad.message else {
        return Err(Stop::begins_late(first.name()));
    };
    let mut client = ask(start, first.mad.transaction_id, request);
    let mut server = Lookups::default();
    let (mut now, mut last_answer, mut first_reply) = (start, None, None);
    for (at, frame) in frames.iter().enumerate() {
        let ours = if let Message::SidrReply(reply) = &frame.mad.message {
            let SidrReply { status, qpn, qkey, private_data, .. } = *reply;
            let answer = Answer { status, qpn, qkey, private_data };
            // A host that does not remember its answer asks its application again.
            if last_answer.replace(answer.clone()).is_some_and(|last| last != answer) {
                server = Lookups::default();
            }
            if let Some(incoming) = server.receive(start, PEER, first.mad.clone()) {
                let id = server.admit(incoming);
                _ = server.answer(start, id, &answer);
            }
            first_reply.get_or_insert((frame, reply));
            server.poll_transmit()
        } else {
            if at > 0 {
                now = client.next_deadline().unwrap_or(now);
                client.handle_timers(now);
            }
            client.poll_transmit()
        };
        let mut ours = ours.ok_or_else(|| frame.location().not_sent("in this lookup"))?.mad;
        if let (Message::SidrReply(ours), Message::SidrReply(trace)) =
            (&mut ours.message, &frame.mad.message)
        {
            gaps.adopt(frame.number, "ECE", &mut ours.ece, trace.ece);
            gaps.adopt(frame.number, "additional information", &mut ours.info, trace.info);
        }
        frame.location().same_mad(&frame.mad, &ours)?;
    }
    let (frame, reply) = first_reply.ok_or_else(|| Stop::ends_early(first.name()))?;
    _ = client.receive(now, PEER, frame.mad.clone());
    let event = client.poll_event().map(|(_, event)| event);
    frame.location().same("outcome", &Some(Event::Answered(Box::new(reply.clone()))), &event)
}

fn ask(now: Instant, transaction_id: u64, request: &SidrRequest) -> Lookups {
    let SidrRequest { request_id, pkey, service_id, private_data } = *request;
    let mut choices =
        CountingChoices { comm_id: request_id, psn: 0, transaction_id: low_half(transaction_id) };
    // A SIDR_REQ names neither its interval nor its resends.
    let (interval, resends) = (Duration::from_secs(1), u8::MAX);
    let mut client = Lookups::default();
    let params = LookupParams {
        service_id,
        pkey,
        private_data,
        interval,
        resends,
        versions: Default::default(),
    };
    client.resolve(now, PEER, &params, &mut choices);
    client
}
