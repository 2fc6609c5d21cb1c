//! Connects two queue pairs of the ibverbs crate through our CM, and moves a message each way.
//!
//! `IBCM_DEVICE=rxe0 other-queue-pairs LOCAL_IP`
//!
//! That crate shows no raw handle, so the CM gets only each queue pair's number. It also always
//! sends from PSN 0, so both ends announce 0.

use std::time::{Duration, Instant};

use ibcm::Stack;
use ibcm::cm::{EventKind, Id, Parameters};
use ibcm::mad::{Psn, QpState, Qpn};
use ibverbs::{
    CompletionQueue, Context, Gid, PreparedQueuePair, ProtectionDomain, QueuePair,
    QueuePairEndpoint, ibv_qp_type, ibv_wc,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TIMEOUT: Duration = Duration::from_secs(20);
const PSN: Psn = Psn(0);
const READ_DEPTH: u8 = 1;

fn main() -> Result<()> {
    let ip = std::env::args().nth(1).ok_or("usage: other-queue-pairs LOCAL_IP")?.parse()?;
    let stack = Stack::open()?;
    let context = open(stack.domain(ip)?.device().name())?;
    let (domain, completions) = (context.alloc_pd()?, context.create_cq(2, 0)?);
    let prepare = |id: &Id| prepare(id, &context, &domain, &completions);

    let channel = stack.event_channel();
    let next = || -> Result<_> { Ok(channel.next_event_timeout(TIMEOUT)?.ok_or("no event")?.kind) };
    macro_rules! expect {
        ($kind:pat $(=> $value:expr)?) => {
            match next()? {
                $kind => { $($value)? }
                other => return Err(format!("unexpected event: {other:?}").into()),
            }
        };
    }

    let (listener, client) = (channel.create_id()?, channel.create_id()?);
    listener.bind((ip, 0))?;
    listener.listen(1)?;
    client.resolve_address(listener.local_address().ok_or("not bound")?, TIMEOUT)?;
    expect!(EventKind::AddressResolved);
    client.resolve_route(TIMEOUT)?;
    expect!(EventKind::RouteResolved);
    let (client_queue_pair, parameters) = prepare(&client)?;
    client.connect(&parameters)?;

    let server = expect!(EventKind::ConnectRequest(id, _) => id);
    let (server_queue_pair, parameters) = prepare(&server)?;
    let mut server_queue_pair = make_ready(&server, server_queue_pair)?;
    server.accept(&parameters)?;

    expect!(EventKind::ConnectResponse(_));
    let mut client_queue_pair = make_ready(&client, client_queue_pair)?;
    client.establish()?;
    expect!(EventKind::Established(_));
    for id in [&client, &server] {
        assert_eq!(id.qp_attributes(QpState::ReadyToReceive)?.receive_psn, Some(PSN));
        assert_eq!(id.qp_attributes(QpState::ReadyToSend)?.send_psn, Some(PSN));
    }

    let (at_client, at_server) = (&mut client_queue_pair, &mut server_queue_pair);
    carry(b"from the client", at_client, at_server, &domain, &completions)?;
    carry(b"and from the server", at_server, at_client, &domain, &completions)?;

    client.disconnect()?;
    expect!(EventKind::Disconnected);
    server.disconnect()?;
    expect!(EventKind::Disconnected);
    println!("verified a message each way, from PSN 0");
    Ok(())
}

fn open(name: &str) -> Result<Context> {
    let devices = ibverbs::devices()?;
    let device = devices
        .iter()
        .find(|device| device.name().is_some_and(|its| its.to_bytes() == name.as_bytes()))
        .ok_or_else(|| format!("libibverbs has no device {name}"))?;
    Ok(device.open()?)
}

/// Makes a queue pair for the ID's path, and the parameters that describe it to the peer.
fn prepare<'a>(
    id: &Id,
    context: &Context,
    domain: &'a ProtectionDomain<'a>,
    completions: &'a CompletionQueue<'a>,
) -> Result<(PreparedQueuePair<'a>, Parameters)> {
    id.configure(|options| options.psn = Some(PSN))?;
    let path = id.path().ok_or("no path")?;
    // A GID is listed once for each version of RoCE, and the CM prefers the later.
    let source = context
        .gid_table()
        .iter()
        .filter(|entry| entry.gid == gid(path.source))
        .max_by_key(|entry| entry.gid_type)
        .ok_or("the device lacks the path's GID")?;
    let queue_pair = domain
        .create_qp(completions, completions, ibv_qp_type::IBV_QPT_RC)
        .set_gid_index(source.gid_index)
        .set_path_mtu(u8::from(path.mtu).into())
        .set_rq_psn(PSN.0)
        .set_max_rd_atomic(READ_DEPTH)
        .set_max_dest_rd_atomic(READ_DEPTH)
        // The crate's own, 66 µs, is too short for a device in software.
        .set_timeout(18)
        .build()?;
    let mut parameters = Parameters::default();
    parameters.qpn = Some(Qpn(queue_pair.endpoint().num));
    parameters.initiator_depth = Some(READ_DEPTH);
    parameters.responder_resources = Some(READ_DEPTH);
    Ok((queue_pair, parameters))
}

/// Moves it to RTS, towards the peer that the CM has heard from.
fn make_ready<'a>(id: &Id, queue_pair: PreparedQueuePair<'a>) -> Result<QueuePair<'a>> {
    let attributes = id.qp_attributes(QpState::ReadyToReceive)?;
    let (qpn, address) = attributes.peer_qpn.zip(attributes.address).ok_or("no peer")?;
    let gid = address.global.map(|route| gid(route.gid));
    Ok(queue_pair.handshake(QueuePairEndpoint { num: qpn.0, lid: address.lid.0, gid })?)
}

fn gid(ours: ibcm::mad::Gid) -> Gid {
    let mut theirs = ibverbs_sys::ibv_gid::default();
    theirs.raw = ours.0;
    theirs.into()
}

fn carry(
    message: &[u8],
    from: &mut QueuePair,
    to: &mut QueuePair,
    domain: &ProtectionDomain,
    completions: &CompletionQueue,
) -> Result<()> {
    const SEND: u64 = 1;
    const RECEIVE: u64 = 2;
    let (mut sent, mut received) = (domain.allocate(message.len())?, domain.allocate::<u8>(64)?);
    sent.copy_from_slice(message);
    // SAFETY: neither is touched until both have completed, and each is deregistered before it
    // is freed.
    unsafe {
        to.post_receive(&mut received, .., RECEIVE)?;
        from.post_send(&mut sent, .., SEND)?;
    }
    let (start, mut waiting, mut length) = (Instant::now(), 2, 0);
    while waiting > 0 {
        assert!(start.elapsed() < TIMEOUT, "no completion");
        for completion in completions.poll(&mut [ibv_wc::default()])? {
            assert_eq!(completion.error(), None);
            waiting -= 1;
            if completion.wr_id() == RECEIVE {
                length = completion.len();
            }
        }
        std::thread::yield_now();
    }
    assert_eq!(&received[..length], message);
    Ok(())
}
