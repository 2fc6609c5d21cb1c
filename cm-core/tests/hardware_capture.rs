//! In the place of either InfiniBand adapter of a public capture, we send what it sent.
//!
//! The handshakes are those of IPoIB's connected mode. There are two differences:
//! - The upper half of a REQ's transaction ID, which the kernel fills in after we have sent it.
//! - IPoIB's REP offers no RDMA reads, though its REQ would serve some. By default we answer with
//!   the request's depths, so the test sets them as an application would.

use std::time::Instant;

use ibcm_cm_core::*;
use ibcm_mad::cm::{CmMad, Message, Reply, Request};
use ibcm_mad::port::MadAddress;
use ibcm_mad::{AddressVector, CommId, Guid, Lid, Path, Pkey, Psn, Qpn, Timeout};
use ibcm_test_kit::erf::{self, Datagram};

/// The path in the capture's only PathRecord, with this REQ's two ends put in. The other paths were
/// looked up before the capture began, and are in the same subnet.
fn path_from_the_sa(datagrams: &[Datagram], sent: &Datagram, request: &Request) -> Path {
    let is_path_answer =
        |mad: &&[u8]| mad.len() == 256 && mad[1..4] == [3, 2, 0x81] && mad[16..18] == [0, 0x35];
    let mut mads = datagrams.iter().map(|datagram| &datagram.payload[..]);
    let record = &mads.find(is_path_answer).unwrap()[56..];
    Path {
        source: request.primary.local_gid,
        destination: request.primary.remote_gid,
        source_lid: Lid(sent.source_lid),
        destination_lid: Lid(sent.destination_lid),
        pkey: Pkey(u16::from_be_bytes([record[50], record[51]])),
        flow_label: u32::from_be_bytes(record[44..48].try_into().unwrap()) >> 8 & 0xf_ffff,
        hop_limit: record[47],
        traffic_class: record[48],
        service_level: record[53] & 0xf,
        mtu: (record[54] & 0x3f).into(),
        rate: record[55] & 0x3f,
        packet_lifetime: Timeout::from_exponent(record[56] & 0x3f),
    }
}

fn link(path: Path, node_guid: Guid, ack_delay: Timeout) -> Link {
    let data = AddressVector { lid: path.destination_lid, ..AddressVector::default() };
    Link {
        port: LocalPort { id: PortId(0), number: 1, node_guid, ack_delay },
        path,
        reverse: None,
        data,
        pkey_index: 0,
        mads: MadAddress { vector: data, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 },
    }
}

fn via(datagram: &Datagram) -> Via {
    let vector = AddressVector { lid: Lid(datagram.source_lid), ..AddressVector::default() };
    Via { port: PortId(0), peer: MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: 0 } }
}

fn endpoint(id: CommId, psn: Psn, transaction_id: u64) -> Endpoint {
    let transaction_id = transaction_id as u32;
    Endpoint::new(Box::new(CountingChoices { comm_id: id.0, psn: psn.0, transaction_id }))
}

fn proposal(request: &Request) -> ReqParams {
    let Request { responder_resources, initiator_depth, .. } = *request;
    ReqParams {
        transport: request.transport,
        ece: request.ece,
        service_id: request.service_id,
        qpn: request.qpn,
        psn: None,
        depths: ReadDepths { responder_resources, initiator_depth },
        retry_count: request.retry_count,
        rnr_retry_count: request.rnr_retry_count,
        flow_control: request.flow_control,
        srq: request.srq,
        cm_timeout: request.remote_cm_timeout,
        max_cm_retries: request.max_cm_retries,
        alternate: None,
        private_data: request.private_data,
    }
}

/// Compares bytes, so that reserved bits count too.
#[track_caller]
fn assert_sends(endpoint: &mut Endpoint, theirs: &Datagram, kernels_half: u64) {
    let Transmit { via, mut mad } = endpoint.poll_transmit().unwrap();
    mad.transaction_id |= kernels_half;
    assert_eq!(mad, CmMad::parse(&theirs.payload).unwrap());
    assert_eq!(mad.encode(), theirs.payload);
    assert_eq!(via.peer.vector.lid, Lid(theirs.destination_lid));
}

#[test]
#[ignore = "needs the public captures in IBCM_CAPTURES"]
fn req_rep_and_rtu_are_the_hardwares() {
    let datagrams = erf::datagrams("infiniband.pcap");
    let mads: Vec<_> = (datagrams.iter().filter(|datagram| datagram.destination_qpn == 1))
        .filter_map(|datagram| Some((datagram, CmMad::parse(&datagram.payload).ok()?)))
        .collect();
    assert_eq!(mads.len(), 9, "three handshakes");
    // A REQ carries its adapter's ACK delay only as part of a sum. Each requester also sends a REP
    // in this capture, so the delay is taken from that.
    let ack_delay_of = |guid| {
        let delay = mads.iter().find_map(|(_, mad)| match &mad.message {
            Message::Reply(reply) if reply.node_guid == guid => Some(reply.target_ack_delay),
            _ => None,
        });
        delay.unwrap()
    };
    let now = Instant::now();
    for handshake in mads.chunks(3) {
        let [(req, first), (rep, second), (rtu, _)] = handshake else { unreachable!() };
        let (Message::Request(request), Message::Reply(reply)) = (&first.message, &second.message)
        else {
            panic!("the handshakes overlap")
        };
        let kernels_half = first.transaction_id & !0xffff_ffff;

        let mut client = endpoint(request.sender, request.starting_psn, first.transaction_id);
        let path = path_from_the_sa(&datagrams, req, request);
        let way_there = link(path, request.node_guid, ack_delay_of(request.node_guid));
        let id = client.connect(now, way_there, &proposal(request));
        assert_sends(&mut client, req, kernels_half);
        assert!(client.receive(now, via(rep), &rep.payload).is_none());
        client.send_rtu(now, id).unwrap();
        assert_sends(&mut client, rtu, kernels_half);

        let mut server = endpoint(reply.sender, reply.starting_psn, 0);
        let incoming = server.receive(now, via(req), &req.payload).unwrap();
        let path = request.path_back(&request.primary);
        let id = server.admit(incoming, link(path, reply.node_guid, reply.target_ack_delay), None);
        server.set_depths(id, ReadDepths::default()).unwrap();
        let Reply { qpn, rnr_retry_count, flow_control, srq, private_data, .. } = *reply;
        let acceptance =
            RepParams { ece: reply.ece, qpn, rnr_retry_count, flow_control, srq, private_data };
        server.accept(now, id, &acceptance).unwrap();
        assert_sends(&mut server, rep, 0);
        assert!(server.receive(now, via(rtu), &rtu.payload).is_none());
        assert_eq!(server.poll_event(), Some((id, Event::Established)));
    }
}
