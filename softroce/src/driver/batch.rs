//! Batches of packets that cross the kernel in one system call, by UDP's segmentation and receive
//! offload (GSO and GRO). The send port builds them, and the engine splits those that arrive.
//!
//! All packets in a batch have the same route and length, except that the last may be shorter. An
//! ACK therefore cannot precede a longer request. We swap the two for sending, and the receiver
//! swaps them back.

use std::net::SocketAddr;

use crate::icrc;
use crate::packet::{ACK_PACKET, Buffer, MAX_PACKET, is_ack, is_request};
use crate::transport::Route;

/// What a UDP datagram can hold.
const MAX_BYTES: usize = 65_507;
/// The most segments that older kernels take in one call.
const MAX_PACKETS: u16 = 64;

/// Where a batch goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flow {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub route: Route,
}

pub struct GsoBatch {
    /// `None` while it is empty.
    pub flow: Option<Flow>,
    pub segment: usize,
    pub packets: u16,
    length: usize,
    /// Long enough to lay out one more packet than fits.
    room: Box<[u8]>,
}

impl GsoBatch {
    pub fn new() -> Self {
        let room = vec![0; MAX_BYTES + MAX_PACKET].into();
        Self { flow: None, segment: 0, packets: 0, length: 0, room }
    }

    pub fn clear(&mut self) {
        (self.flow, self.packets, self.length) = (None, 0, 0);
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.room[..self.length]
    }

    /// Where the next packet is to be laid out.
    pub fn end(&mut self) -> &mut Buffer {
        self.room[self.length..].first_chunk_mut().expect("there is room for one more")
    }

    /// Whether it has no room for another packet like its first.
    pub fn is_full(&self) -> bool {
        self.packets == MAX_PACKETS
            || self.length + self.segment > MAX_BYTES
            || self.length < self.segment * usize::from(self.packets)
    }

    /// Adds the packet of `length` bytes that has been laid out at `end`, and fills in its ICRC.
    /// Returns false if the packet cannot join this batch, which must then be sent first.
    pub fn push(&mut self, flow: Flow, length: usize) -> bool {
        if self.flow.is_some_and(|ours| ours != flow || self.is_full()) {
            return false;
        }
        let (ahead, packet) = self.room[..self.length + length].split_at(self.length);
        if may_swap(ahead, packet) {
            self.room[..ACK_PACKET + length].rotate_left(ACK_PACKET);
            self.clear();
            return self.push(flow, length) && self.push(flow, ACK_PACKET);
        }
        if self.packets == 0 {
            (self.flow, self.segment) = (Some(flow), length);
        } else if length > self.segment {
            return false;
        }
        // The kernel gives each packet its index in the batch as its IPv4 identification.
        icrc::fill_in(flow.from, flow.to, self.packets, &mut self.room[self.length..][..length]);
        (self.packets, self.length) = (self.packets + 1, self.length + length);
        true
    }
}

/// The packets of a batch that has arrived, each with its index in it.
pub fn split(bytes: &[u8], segment: usize) -> impl Iterator<Item = (u16, &[u8])> {
    let (first, rest) = bytes.split_at(segment.min(bytes.len()));
    let is_swapped = may_swap(rest, first);
    let (ack, rest) = if is_swapped { (Some((1, rest)), &[][..]) } else { (None, rest) };
    let rest = rest.chunks(segment.max(1)).zip(1..=u16::MAX).map(|(packet, index)| (index, packet));
    ack.into_iter().chain([(0, first)]).chain(rest)
}

/// An ACK and a request belong to opposite directions, so their order means nothing.
fn may_swap(ack: &[u8], request: &[u8]) -> bool {
    is_ack(ack) && request.len() > ACK_PACKET && is_request(request)
}
