//! Clients and a server on a virtual clock.

mod exchanges;
mod recordings;
mod repeats;
mod second_version;

use std::time::{Duration, Instant};

use ibcm_mad::agent::{CountingChoices, Dropped, PortId, Via};
use ibcm_mad::cm::{CmMad, Message, SidrReply, SidrStatus};
use ibcm_mad::port::MadAddress;
use ibcm_mad::{AddressVector, Gid, GlobalRoute, Lid, Pkey, Qpn, ServiceId};

use crate::*;

const INTERVAL: Duration = Duration::from_secs(1);
const CLIENT: Via = via(0, Some(1), 64);
const SERVER: Via = via(0, Some(2), 64);
const QUESTION: LookupParams = LookupParams {
    versions: ibcm_mad::agent::Versions::Standard,
    service_id: ServiceId(0x0111_1c06),
    pkey: Pkey::DEFAULT,
    private_data: [7; 216],
    interval: INTERVAL,
    resends: 3,
};
const ANSWER: Answer =
    Answer { status: SidrStatus::Success, qpn: Qpn(17), qkey: 0x0123_4567, private_data: [8; 136] };

const fn via(lid: u16, gid: Option<u8>, hop_limit: u8) -> Via {
    let global = match gid {
        Some(gid) => Some(GlobalRoute {
            gid: Gid([gid; 16]),
            gid_index: 0,
            hop_limit,
            traffic_class: 0,
            flow_label: 0,
        }),
        None => None,
    };
    let vector = AddressVector { lid: Lid(lid), service_level: 0, path_bits: 0, rate: 0, global };
    Via { port: PortId(0), peer: MadAddress { vector, qpn: Qpn(1), pkey_index: 0 } }
}

/// The one MAD that it has to send, which must go by `to`, as the wire delivers it.
fn sent(side: &mut Lookups, to: Via) -> CmMad {
    let transmit = side.poll_transmit().unwrap();
    assert_eq!((transmit.via, side.poll_transmit()), (to, None));
    CmMad::parse(&transmit.mad.encode()).unwrap()
}

/// A client that has asked, its lookup, and its request.
fn asked(now: Instant, to: Via) -> (Lookups, LookupId, CmMad) {
    let mut client = Lookups::default();
    let id = client.resolve(now, to, &QUESTION, &mut CountingChoices::below_wrap(1));
    let request = sent(&mut client, to);
    (client, id, request)
}

fn admit(server: &mut Lookups, now: Instant, from: Via, request: &CmMad) -> LookupId {
    let incoming = server.receive(now, from, request.clone()).unwrap();
    server.admit(incoming)
}

fn serve(server: &mut Lookups, now: Instant, from: Via, request: &CmMad) -> CmMad {
    let id = admit(server, now, from, request);
    server.answer(now, id, &ANSWER).unwrap();
    sent(server, from)
}

fn reply_in(mad: &CmMad) -> &SidrReply {
    let Message::SidrReply(reply) = &mad.message else { panic!("{mad:?}") };
    reply
}

fn answered(mad: &CmMad) -> Event {
    Event::Answered(Box::new(reply_in(mad).clone()))
}
