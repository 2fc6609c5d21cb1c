//! Two soft devices on loopback, through the safe API.

use std::net::IpAddr;
use std::time::Duration;

use ibcm_datapath::{Access, CompletionQueue, Device, Domain, Pool, QueuePair, QueueSizes};
use ibcm_mad::{AddressVector, GlobalRoute, Mtu, Psn, QpAttributes, QpState, RnrTimer, Timeout};
use ibcm_softroce::{Config, SoftDevice};

use crate::{MESSAGE, PING, Player, Waiting, pattern, pin, time};

const RECEIVES: usize = 4;

pub struct End {
    address: IpAddr,
    domain: Domain,
    pings: Pool,
    completions: CompletionQueue<()>,
    pair: QueuePair<()>,
    waiting: Waiting,
}

impl End {
    fn new(waiting: Waiting) -> Self {
        // Away from 4791, which an rxe device on this host would hold.
        let soft = SoftDevice::open(Config::loopback().udp_port(14791)).unwrap();
        let (address, device) = (soft.address(), Device::from_backend(soft));
        let (domain, sizes) = (device.create_domain().unwrap(), QueueSizes::default());
        let mut completions = CompletionQueue::new(&device, sizes.completions()).unwrap();
        let pair = QueuePair::new(&domain, &mut completions, &sizes).unwrap();
        let pings = domain.pool(sizes.completions() as usize, PING).unwrap();
        Self { address, domain, pings, completions, pair, waiting }
    }

    fn connect(&self, peer: &Self) {
        let [mut init, mut receive, mut send] =
            [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend]
                .map(QpAttributes::for_state);
        (init.port, init.pkey_index, init.access) = (Some(1), Some(0), Some(Access::REMOTE_WRITE));
        let global = Some(GlobalRoute { gid: peer.address.into(), ..Default::default() });
        receive.address = Some(AddressVector { global, ..Default::default() });
        (receive.mtu, receive.peer_qpn) = (Some(Mtu::Bytes4096), Some(peer.pair.number()));
        (receive.receive_psn, receive.responder_resources) = (Some(Psn(0)), Some(1));
        receive.rnr_timer = Some(RnrTimer::from_code(14));
        (send.send_psn, send.initiator_depth) = (Some(Psn(0)), Some(1));
        (send.retry_count, send.rnr_retry_count) = (Some(7), Some(7));
        send.ack_timeout = Some(Timeout::from_exponent(18));
        for step in [init, receive, send] {
            self.pair.control().modify(&step).unwrap();
        }
    }

    fn post_receive(&mut self) {
        self.pair.post_recv(self.pings.take().unwrap(), ()).unwrap();
    }

    fn wait(&mut self) {
        if self.waiting == Waiting::Blocking {
            self.completions.wait(None).unwrap();
        }
    }
}

/// Each device's own thread is on the core of its end.
pub fn players(waiting: Waiting, cores: [usize; 2]) -> [End; 2] {
    let mut ends = cores.map(|core| {
        pin(core);
        End::new(waiting)
    });
    pin(cores[0]);
    ends[0].connect(&ends[1]);
    ends[1].connect(&ends[0]);
    ends.iter_mut().for_each(|end| (0..RECEIVES).for_each(|_| end.post_receive()));
    ends
}

/// Writes one message at a time. Either one thread polls both ends, or it sleeps and leaves the
/// target to its device's thread.
pub fn writes(waiting: Waiting) -> Vec<Duration> {
    let [mut writer, mut target] = [(); 2].map(|()| End::new(waiting));
    writer.connect(&target);
    target.connect(&writer);
    let exposed = target.domain.expose(MESSAGE, Access::REMOTE_WRITE).unwrap();
    let mut source = writer.domain.buffer(MESSAGE).unwrap();
    source.fill_from(&pattern(MESSAGE)).unwrap();
    let mut source = Some(source);
    let times = time(|| {
        let mut batch = writer.pair.batch();
        batch.write(source.take().unwrap(), exposed.remote(), ()).unwrap();
        batch.submit().unwrap();
        while source.is_none() {
            writer.wait();
            if let Some(mut done) = writer.completions.poll().next() {
                done.status.unwrap();
                source = done.take_buffer();
            } else {
                assert!(target.completions.poll().next().is_none());
            }
        }
    });
    let mut written = vec![0; MESSAGE];
    exposed.read_at(0, &mut written).unwrap();
    assert!(written == pattern(MESSAGE));
    times
}

impl Player for End {
    fn send(&mut self, ping: &[u8; PING]) {
        let mut buffer = self.pings.take().unwrap();
        buffer.fill_from(ping).unwrap();
        let mut batch = self.pair.batch();
        batch.send(buffer, ()).unwrap();
        batch.submit().unwrap();
    }

    fn receive(&mut self) -> [u8; PING] {
        if self.pair.recv_room() > self.pair.sizes().receives as usize - RECEIVES {
            self.post_receive();
        }
        loop {
            self.wait();
            if let Some(done) = self.completions.poll().next() {
                done.status.unwrap();
                if done.kind.is_receive() {
                    return done.buffers[0][..].try_into().unwrap();
                }
            }
        }
    }
}
