//! An SA that treats multicast groups as OpenSM does, for one port.

use std::collections::BTreeMap;

use ibcm_mad::sa::{JoinState, MemberMask, MemberRecord, Status};
use ibcm_mad::{Gid, Lid, Mtu, Pkey};
use ibcm_sa_client::{MemberCall, MemberMethod, SaError};

pub const BROADCAST_QKEY: u32 = 0xb1b;
const INVALID: SaError = SaError::Refused(Status::InvalidRequest);

pub struct Sa {
    /// Each record's join state is the port's.
    pub groups: BTreeMap<Gid, MemberRecord>,
    pub capacity: usize,
    pub is_ready: bool,
    pub knows_send_only: bool,
    next_lid: u16,
    assigned: u128,
}

impl Sa {
    pub fn new(first_lid: u16) -> Self {
        let broadcast = |(pkey, lid)| {
            let group = format!("ff12:401b:{pkey:x}::ffff:ffff").parse().unwrap();
            let (pkey, lid, qkey, mtu) = (Pkey(pkey), Lid(lid), BROADCAST_QKEY, Mtu::Bytes2048);
            (group, MemberRecord { group, pkey, lid, qkey, mtu, ..Default::default() })
        };
        Self {
            groups: [(0xffff, first_lid), (0x8001, first_lid + 1)].map(broadcast).into(),
            capacity: usize::MAX,
            is_ready: true,
            knows_send_only: true,
            next_lid: first_lid + 2,
            assigned: 0,
        }
    }

    pub fn states(&self) -> Vec<u8> {
        self.groups
            .values()
            .map(|group| group.join_state.bits())
            .filter(|&bits| bits != 0)
            .collect()
    }

    pub fn take(&mut self, call: &MemberCall) -> Result<MemberRecord, SaError> {
        let requested = call.record;
        match call.method {
            MemberMethod::Get => {
                (self.groups.get(&requested.group).copied().filter(|_| self.is_ready))
                    .ok_or(SaError::Refused(Status::NoRecords))
            }
            _ if !self.is_ready => Err(INVALID),
            MemberMethod::Set => self.join(requested, call.mask),
            MemberMethod::Delete => {
                let group = self.groups.get_mut(&requested.group);
                let group =
                    group.filter(|g| g.join_state.contains(requested.join_state)).ok_or(INVALID)?;
                let drops_both = (group.join_state.bits(), requested.join_state.bits()) == (9, 1);
                group.join_state -= requested.join_state;
                if drops_both {
                    // OpenSM 3.3.23 drops the port from both states, and keeps the group for ever.
                    group.join_state = JoinState::empty();
                    return Ok(requested);
                }
                if group.join_state.is_empty() && !requested.group.0.ends_with(&[0xff; 4]) {
                    self.groups.remove(&requested.group);
                }
                Ok(requested)
            }
        }
    }

    fn join(
        &mut self,
        mut requested: MemberRecord,
        mask: MemberMask,
    ) -> Result<MemberRecord, SaError> {
        if requested.join_state == JoinState::SEND_ONLY_FULL && !self.knows_send_only {
            return Err(INVALID);
        }
        if let Some(group) = self.groups.get_mut(&requested.group) {
            let other_qkey = mask.contains(MemberMask::QKEY) && group.qkey != requested.qkey;
            if other_qkey || group.pkey != requested.pkey {
                return Err(INVALID);
            }
            group.join_state |= requested.join_state;
            return Ok(*group);
        }
        if !mask.contains(MemberMask::from_bits_retain(0x130c7)) {
            return Err(SaError::Refused(Status::TooFewComponents));
        } else if requested.group.0.starts_with(&[0xff, 0x12, 0xa0, 0x1b]) {
            return Err(INVALID);
        } else if self.groups.len() >= self.capacity {
            return Err(SaError::NoResources);
        } else if requested.group.is_zero() {
            requested.group = Gid((0xff12_a01b << 96 | self.assigned).to_be_bytes());
            self.assigned += 1;
        }
        requested.lid = Lid(self.next_lid);
        self.next_lid = self.next_lid.wrapping_add(1) | 0xc000;
        self.groups.insert(requested.group, requested);
        Ok(requested)
    }
}
