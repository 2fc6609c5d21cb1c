//! One end of a connection over real sockets, driven through the back end.

pub mod datagrams;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::Arc;

use ibcm_datapath::backend::*;
use ibcm_mad::*;
use ibcm_softroce::{Config, SoftDevice};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub const FIRST_PSN: Psn = Psn(Psn::MASK - 20);

pub fn vector(address: IpAddr, traffic_class: u8, hop_limit: u8) -> AddressVector {
    let global =
        GlobalRoute { gid: address.into(), hop_limit, traffic_class, ..Default::default() };
    AddressVector { global: Some(global), ..Default::default() }
}

pub fn is_readable(descriptor: BorrowedFd, within_seconds: i64) -> bool {
    let wait = Timespec { tv_sec: within_seconds, tv_nsec: 0 };
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&wait)).unwrap() == 1
}

pub struct End {
    pub device: Arc<SoftDevice>,
    pub qpn: Qpn,
    pub target: MemoryTarget,
    memory: *mut [u8],
    domain: Handle,
    region: Handle,
    channel: (Handle, RawFd),
    completions: Handle,
    pair: Handle,
}

impl End {
    pub fn new(config: Config, contents: Vec<u8>) -> Self {
        Self::on(SoftDevice::open(config).unwrap(), contents)
    }

    pub fn on(device: Arc<SoftDevice>, contents: Vec<u8>) -> Self {
        Self::of_kind(device, contents, false)
    }

    fn of_kind(device: Arc<SoftDevice>, contents: Vec<u8>, for_datagrams: bool) -> Self {
        let (domain, channel) = (device.create_domain().unwrap(), device.create_channel().unwrap());
        let memory = Box::into_raw(contents.into_boxed_slice());
        let capacity = Capacity {
            sends: 8,
            receives: 1024,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        // SAFETY: the handles are fresh, and the memory outlives its region.
        unsafe {
            let region =
                device.register(domain, memory, Access::all(), Sharing::Exclusive).unwrap();
            let completions = device.create_completion_queue(2048, channel.0, 0).unwrap();
            let mut parts = QpInitAttributes {
                for_datagrams,
                shared_receives: None,
                domain,
                completions,
                capacity,
            };
            let (pair, qpn) = device.create_queue_pair(&mut parts).unwrap();
            let target = MemoryTarget { address: memory.addr() as u64, key: region.remote_key };
            Self {
                device,
                qpn,
                target,
                memory,
                domain,
                region: region.handle,
                channel,
                completions,
                pair,
            }
        }
    }

    pub fn connect(&self, peer: AddressVector, qpn: Qpn, mtu: Mtu) {
        self.connect_in(0, peer, qpn, mtu);
        assert_eq!(self.query().address, Some(peer));
    }

    pub fn query(&self) -> QpAttributes {
        // SAFETY: the queue pair is alive.
        unsafe { self.device.query(self.pair) }.unwrap()
    }

    pub fn connect_in(&self, pkey_index: u16, peer: AddressVector, qpn: Qpn, mtu: Mtu) {
        let [mut init, mut receive, mut send] =
            [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend]
                .map(QpAttributes::for_state);
        (init.port, init.pkey_index, init.access) =
            (Some(1), Some(pkey_index), Some(Access::all()));
        (receive.address, receive.mtu, receive.peer_qpn) = (Some(peer), Some(mtu), Some(qpn));
        (receive.receive_psn, receive.responder_resources) = (Some(FIRST_PSN), Some(4));
        receive.rnr_timer = Some(RnrTimer::from_code(14));
        (send.send_psn, send.initiator_depth) = (Some(FIRST_PSN), Some(4));
        (send.retry_count, send.rnr_retry_count) = (Some(7), Some(7));
        send.ack_timeout = Some(Timeout::from_exponent(20));
        for step in [init, receive, send] {
            // SAFETY: the queue pair is alive.
            unsafe { self.device.modify(self.pair, &step) }.unwrap();
        }
    }

    fn segment(&self, length: usize) -> Segment {
        Segment { address: self.target.address, length: length as u32, local_key: self.target.key }
    }

    pub fn post_receive(&self, length: usize) {
        let segments = &self.segment(length);
        let request = ReceiveRequest { id: 0, next: ptr::null(), segments, segment_count: 1 };
        // SAFETY: the queue pair is alive, and the segment is in its region.
        unsafe {
            self.device.post_receive(self.pair, ibcm_datapath::backend::RequestList::new(&request))
        }
        .unwrap();
    }

    pub fn post(&self, opcode: u32, length: usize, memory: MemoryTarget) {
        self.post_to(opcode, send_flag::SIGNALLED, length, Target { memory });
    }

    fn post_to(&self, opcode: u32, flags: u32, length: usize, target: Target) {
        let request = SendRequest {
            id: 0,
            next: ptr::null(),
            segments: &self.segment(length),
            segment_count: 1,
            opcode,
            flags,
            immediate_or_key: 0,
            target,
            remote_srq: 0,
            bind: Bind::default(),
        };
        // SAFETY: as in `post_receive`.
        unsafe {
            self.device.post_send(self.pair, ibcm_datapath::backend::RequestList::new(&request))
        }
        .unwrap();
    }

    /// Sleeps on the channel until the next completion.
    pub fn wait(&self) -> WorkCompletion {
        let mut done = [WorkCompletion::default()];
        // SAFETY: the queue and its channel are alive.
        unsafe {
            loop {
                self.device.arm(self.completions).unwrap();
                if self.device.poll(self.completions, &mut done).unwrap() == 1 {
                    while self.device.take_notification(self.channel.0).unwrap().is_some() {}
                    return done[0];
                }
                assert!(is_readable(BorrowedFd::borrow_raw(self.channel.1), 60), "no completion");
                let notified = self.device.take_notification(self.channel.0).unwrap();
                assert_eq!(notified, Some(self.completions));
            }
        }
    }

    /// Polls until the next completion.
    pub fn spin(&self) -> WorkCompletion {
        let mut done = [WorkCompletion::default()];
        // SAFETY: the queue is alive.
        while unsafe { self.device.poll(self.completions, &mut done) }.unwrap() == 0 {}
        done[0]
    }

    /// Like `wait`, but does the device's work meanwhile, as the safe API does.
    pub fn sleep(&self) -> WorkCompletion {
        let mut done = [WorkCompletion::default()];
        // SAFETY: the queue and its channel are alive.
        unsafe {
            let descriptors = [BorrowedFd::borrow_raw(self.channel.1), self.device.as_fd()];
            loop {
                self.device.arm(self.completions).unwrap();
                if self.device.poll(self.completions, &mut done).unwrap() == 1 {
                    return done[0];
                }
                if !self.device.sleep(self.channel.0, descriptors, None).unwrap()[0].is_empty() {
                    self.device.take_notification(self.channel.0).unwrap();
                }
            }
        }
    }

    /// Its memory, once no transfer is under way.
    pub fn contents(&self) -> Vec<u8> {
        // Taking the engine's lock orders this after the engine's writes.
        self.device.counters();
        // SAFETY: the memory is alive and at rest.
        unsafe { (*self.memory).to_vec() }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // SAFETY: each object goes once, after all that refer to it.
        unsafe {
            self.device.destroy(Object::QueuePair, self.pair).unwrap();
            self.device.destroy(Object::CompletionQueue, self.completions).unwrap();
            self.device.destroy(Object::Channel, self.channel.0).unwrap();
            self.device.destroy(Object::Region, self.region).unwrap();
            drop(Box::from_raw(self.memory));
        }
    }
}
