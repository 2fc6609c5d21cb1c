//! An end whose queue pair is for datagrams.

use std::sync::Arc;

use ibcm_datapath::backend::*;
use ibcm_mad::*;
use ibcm_softroce::SoftDevice;

use super::End;

pub const QKEY: u32 = 0x0123_4567;
/// The length of each datagram. It is received after the 40 bytes that are kept for a GRH.
pub const PAYLOAD: usize = 100;

impl End {
    /// An end with a UD queue pair, memory that is full of `filler`, and `receives` receives
    /// posted.
    pub fn for_datagrams(
        device: &Arc<SoftDevice>,
        pkey_index: u16,
        filler: u8,
        receives: usize,
    ) -> Self {
        let end = Self::of_kind(Arc::clone(device), vec![filler; 40 + PAYLOAD], true);
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            let step = QpAttributes::for_datagrams(state, 1, pkey_index, QKEY);
            // SAFETY: the queue pair is alive.
            unsafe { device.modify(end.pair, &step) }.unwrap();
        }
        (0..receives).for_each(|_| end.post_receive(40 + PAYLOAD));
        end
    }

    pub fn toward(&self, vector: AddressVector, qpn: Qpn) -> DatagramTarget {
        // SAFETY: the domain is alive.
        let address = unsafe { self.device.create_address(self.domain, 1, &vector) }.unwrap();
        DatagramTarget { address, qpn: qpn.0, qkey: QKEY }
    }

    /// Posts an unsignalled send.
    pub fn send_to(&self, datagram: DatagramTarget) {
        self.post_to(opcode::SEND, 0, PAYLOAD, Target { datagram });
    }

    pub fn attach(&self, gid: Gid, lid: u16) -> std::io::Result<()> {
        // SAFETY: the queue pair is alive.
        unsafe { self.device.attach_group(self.pair, gid, Lid(lid)) }
    }

    pub fn detach(&self, gid: Gid, lid: u16) {
        // SAFETY: the queue pair is alive.
        unsafe { self.device.detach_group(self.pair, gid, Lid(lid)) }.unwrap();
    }

    pub fn is_idle(&self) -> bool {
        // Taking the engine's lock lets it finish with the datagram in hand.
        self.device.counters();
        // SAFETY: the queue is alive.
        unsafe { self.device.poll(self.completions, &mut [WorkCompletion::default()]) }.unwrap()
            == 0
    }
}
