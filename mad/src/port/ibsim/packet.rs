//! A MAD with its addresses, as ibsim's sockets carry it, and the few subnet management packets
//! (SMPs) that a port has to send or refuse by itself.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::port::{Envelope, MAD_SIZE, MadAddress};
use crate::{AddressVector, Lid, Qpn};

pub const NODE_INFO: u16 = 0x11;
pub const SM_INFO: u16 = 0x20;

const LID_ROUTED: u8 = 0x01;
const DIRECTED: u8 = 0x81;
const SA: u8 = 0x03;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const RESPONSE: u8 = 0x80;
const UNSUPPORTED: u8 = 0x0c;
const RETURNING: u8 = 0x80;
const UNDELIVERED: u32 = 110;
/// Marks the SMPs that the port itself sends, in the part of the transaction ID that ibsim leaves
/// alone.
const OWN_MARK: &[u8; 6] = b"ibcm\0\0";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Packet {
    to_lid: U16,
    _after_to: U16,
    /// 0 stands for the sender's base LID.
    from_lid: U16,
    _after_from: U16,
    to_qpn: U32,
    from_qpn: U32,
    status: U32,
    _after_status: U32,
    length: U64,
    mad: [u8; MAD_SIZE],
}

impl Packet {
    fn new(to: Lid, from: Lid, qpn: Qpn) -> Self {
        Self {
            to_lid: to.0.into(),
            from_lid: from.0.into(),
            to_qpn: qpn.0.into(),
            from_qpn: qpn.0.min(Qpn::GENERAL_SERVICES.0).into(),
            length: (MAD_SIZE as u64).into(),
            ..Self::new_zeroed()
        }
    }

    /// The packet for a MAD, which must be no longer than [`MAD_SIZE`].
    pub fn from_envelope(mad: &Envelope, from: Option<Lid>) -> Self {
        let mut packet = Self::new(mad.peer.vector.lid, from.unwrap_or_default(), mad.peer.qpn);
        packet.mad[..mad.bytes.len()].copy_from_slice(&mad.bytes);
        packet
    }

    /// An SMP to our own node by a route of no hops, which needs neither a LID nor a cable.
    pub fn local_get(attribute: u16) -> Self {
        let mut packet = Self::new(Lid::PERMISSIVE, Lid::PERMISSIVE, Qpn(0));
        packet.mad[..4].copy_from_slice(&[1, DIRECTED, 1, GET]);
        packet.mad[10..16].copy_from_slice(OWN_MARK);
        packet.mad[16..18].copy_from_slice(&attribute.to_be_bytes());
        packet.mad[32..36].fill(0xff);
        packet
    }

    /// Whether this is the answer to our [`local_get`](Self::local_get) of `attribute`, or that
    /// request returned.
    pub fn ends_local_get(&self, attribute: u16) -> bool {
        self.mad[1] == DIRECTED
            && self.mad[10..16] == *OWN_MARK
            && self.mad[16..18] == attribute.to_be_bytes()
    }

    pub fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    /// The part of the transaction ID that ibsim leaves alone.
    pub fn transaction(&self) -> u64 {
        u64::from_be_bytes(field(&self.mad, 8)) << 16
    }

    pub fn is_sa(&self) -> bool {
        self.mad[1] == SA
    }

    pub fn is_response(&self) -> bool {
        self.mad[3] & RESPONSE != 0
    }

    pub fn was_returned(&self) -> bool {
        self.status != 0
    }

    pub fn is_smp_request(&self) -> bool {
        matches!(self.mad[1], LID_ROUTED | DIRECTED) && !self.is_response()
    }

    /// Tells the sender of an SMP that no subnet manager is here, if it awaits an answer.
    /// Under ibsim, OpenSM has no timeouts: silence would stall its sweep for ever.
    pub fn refusal(mut self) -> Option<Self> {
        matches!(self.mad[3], GET | SET).then(|| {
            (self.to_lid, self.from_lid) = (self.from_lid, self.to_lid);
            (self.to_qpn, self.from_qpn) = (self.from_qpn, self.to_qpn);
            self.status = UNDELIVERED.into();
            let direction = if self.mad[1] == DIRECTED { RETURNING } else { 0 };
            self.mad[3..6].copy_from_slice(&[RESPONSE | GET, direction, UNSUPPORTED]);
            self
        })
    }

    pub fn envelope(&self, path_mask: u16) -> Envelope {
        let vector = AddressVector {
            lid: Lid(self.from_lid.get()),
            path_bits: (self.to_lid.get() & path_mask) as u8,
            ..AddressVector::default()
        };
        // Only SMPs come from QP0, whatever the sender has filled in.
        let lowest = u32::from(!matches!(self.mad[1], LID_ROUTED | DIRECTED));
        let peer = MadAddress { vector, qpn: Qpn(self.from_qpn.get().max(lowest)), pkey_index: 0 };
        let length = self.length.get().min(MAD_SIZE as u64) as usize;
        Envelope { peer, bytes: self.mad[..length].to_vec() }
    }
}

/// The `N` bytes from `start` on.
pub fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[start + index])
}
