//! Builds the MCMemberRecord and the component mask of each request to the SA: lookups, joins and
//! leaves.

use ibcm_mad::cm::PortSpace;
use ibcm_mad::sa::{JoinState, MemberMask, MemberRecord, Selector};
use ibcm_mad::{Gid, Lid, Pkey};
use ibcm_sa_client::{MemberCall, MemberMethod};

use crate::Join;
use crate::mgid::broadcast_mgid;

const MEMBER: MemberMask = MemberMask::GROUP.union(MemberMask::PORT).union(MemberMask::JOIN_STATE);

pub(crate) fn look_up_broadcast(pkey: Pkey) -> MemberCall {
    let record = MemberRecord { group: broadcast_mgid(pkey), ..MemberRecord::default() };
    MemberCall { method: MemberMethod::Get, record, mask: MemberMask::GROUP }
}

pub(crate) fn look_up_member(group: Gid, port: Gid) -> MemberCall {
    let record = MemberRecord { group, port, ..MemberRecord::default() };
    MemberCall { method: MemberMethod::Get, record, mask: MemberMask::GROUP | MemberMask::PORT }
}

/// A join, with the broadcast group's settings and the component mask of Linux's
/// `cma_join_ib_multicast`. That mask lets the SA create the group (OpenSM:
/// `check_create_comp_mask`).
///
/// A join of the broadcast group itself names fewer fields, so that it can never create it.
pub(crate) fn join(
    group: Gid,
    port: Gid,
    join_state: JoinState,
    join: &Join,
    broadcast: &MemberRecord,
) -> MemberCall {
    let mut mask = MEMBER | MemberMask::PKEY;
    if group != broadcast_mgid(join.pkey) {
        mask |= MemberMask::QKEY | MemberMask::TRAFFIC_CLASS;
        mask |= MemberMask::SERVICE_LEVEL | MemberMask::FLOW_LABEL;
        if join.space == PortSpace::IpOverIb {
            mask |= MemberMask::MTU | MemberMask::RATE | MemberMask::HOP_LIMIT;
        }
    }
    let record = MemberRecord {
        group,
        port,
        join_state,
        qkey: join.qkey.unwrap_or(broadcast.qkey),
        pkey: join.pkey,
        lid: Lid(0),
        mtu_selector: Selector::Exactly,
        rate_selector: Selector::Exactly,
        proxy: false,
        ..*broadcast
    };
    MemberCall { method: MemberMethod::Set, record, mask }
}

pub(crate) fn leave(group: Gid, port: Gid, join_state: JoinState) -> MemberCall {
    let record = MemberRecord { group, port, join_state, ..MemberRecord::default() };
    MemberCall { method: MemberMethod::Delete, record, mask: MEMBER }
}
