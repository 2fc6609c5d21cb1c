//! Translates queue pair attributes to and from `ibv_qp_attr`. The back end uses this for
//! `ibv_modify_qp` and `ibv_query_qp`, and the C libraries use the public functions.

use std::ffi::c_int;

use ibcm_mad::{
    Access, AddressVector, AlternatePath, Gid, GlobalRoute, Lid, Psn, QpAttributes, Qpn, RnrTimer,
    Timeout,
};

use super::abi::{self, AhAttr, QpAttr};

/// Declares both directions from one table of: our field, theirs, its mask bit, and conversions.
/// The alternate path is not in the table, as it spans four of their fields.
macro_rules! translate {
    ($($ours:ident, $theirs:ident, $bit:ident, $to:expr, $from:expr;)+) => {
        /// The mask of every attribute that we know.
        pub(super) const ALL: c_int = abi::IBV_QP_ALT_PATH | $(abi::$bit)|+;

        /// The attributes that are present, and their mask.
        pub(super) fn to_verbs(attributes: &QpAttributes) -> (QpAttr, c_int) {
            let (mut raw, mut mask) = (QpAttr::default(), 0);
            $(if let Some(value) = attributes.$ours.map($to) {
                raw.$theirs = value;
                mask |= abi::$bit;
            })+
            if let Some(alternate) = attributes.alternate {
                alternate_to_verbs(alternate, &mut raw);
                mask |= abi::IBV_QP_ALT_PATH;
            }
            (raw, mask)
        }

        /// The attributes that `mask` names, unless it names one that we do not know.
        pub fn masked_attributes(raw: &QpAttr, mask: c_int) -> Option<QpAttributes> {
            let mut attributes = QpAttributes::default();
            $(attributes.$ours = (mask & abi::$bit != 0).then(|| raw.$theirs).map($from);)+
            if mask & abi::IBV_QP_ALT_PATH != 0 {
                attributes.alternate = Some(alternate_from_verbs(raw)?);
            }
            (mask & !ALL == 0).then_some(attributes)
        }

        pub(super) fn from_verbs(raw: &QpAttr) -> QpAttributes {
            let mut attributes = QpAttributes::default();
            $(attributes.$ours = Some(raw.$theirs).map($from);)+
            attributes.alternate = alternate_from_verbs(raw);
            attributes
        }
    };
}

translate! {
    state, qp_state, IBV_QP_STATE, u32::from, Into::into;
    port, port_num, IBV_QP_PORT, u8::from, u8::from;
    pkey_index, pkey_index, IBV_QP_PKEY_INDEX, u16::from, u16::from;
    access, qp_access_flags, IBV_QP_ACCESS_FLAGS, |access| access.bits(), Access::from_bits_retain;
    qkey, qkey, IBV_QP_QKEY, u32::from, u32::from;
    address, ah_attr, IBV_QP_AV, address_to_verbs, address_from_verbs;
    mtu, path_mtu, IBV_QP_PATH_MTU, |mtu| u8::from(mtu).into(), |code| (code as u8).into();
    peer_qpn, dest_qp_num, IBV_QP_DEST_QPN, |qpn| qpn.0, Qpn;
    receive_psn, rq_psn, IBV_QP_RQ_PSN, |psn| psn.0, Psn;
    responder_resources, max_dest_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC, u8::from, u8::from;
    rnr_timer, min_rnr_timer, IBV_QP_MIN_RNR_TIMER, RnrTimer::code, RnrTimer::from_code;
    send_psn, sq_psn, IBV_QP_SQ_PSN, |psn| psn.0, Psn;
    initiator_depth, max_rd_atomic, IBV_QP_MAX_QP_RD_ATOMIC, u8::from, u8::from;
    ack_timeout, timeout, IBV_QP_TIMEOUT, Timeout::exponent, Timeout::from_exponent;
    retry_count, retry_cnt, IBV_QP_RETRY_CNT, u8::from, u8::from;
    rnr_retry_count, rnr_retry, IBV_QP_RNR_RETRY, u8::from, u8::from;
    migration, path_mig_state, IBV_QP_PATH_MIG_STATE, u32::from, Into::into;
}

/// The attributes that are present as `ibv_modify_qp` takes them, for a queue pair on `port`.
pub fn raw_attributes(attributes: &QpAttributes, port: u8) -> (QpAttr, c_int) {
    let (mut raw, mask) = to_verbs(attributes);
    raw.ah_attr.port_num = attributes.address.map_or(0, |_| port);
    (raw, mask)
}

/// An address as `ibv_create_ah` takes it.
pub fn raw_address(address: AddressVector, port: u8) -> AhAttr {
    AhAttr { port_num: port, ..address_to_verbs(address) }
}

/// Keeps only the attributes that this type of queue pair has. A query fills in every field.
pub(super) fn of_type(qp_type: u32, mut all: QpAttributes) -> QpAttributes {
    let qkey = all.qkey.take();
    if qp_type != abi::IBV_QPT_UD {
        return all;
    }
    let mut few = QpAttributes::default();
    (few.state, few.port, few.pkey_index) = (all.state, all.port, all.pkey_index);
    (few.qkey, few.send_psn) = (qkey, all.send_psn);
    few
}

fn alternate_to_verbs(alternate: AlternatePath, raw: &mut QpAttr) {
    raw.alt_ah_attr = AhAttr { port_num: alternate.port, ..address_to_verbs(alternate.address) };
    raw.alt_port_num = alternate.port;
    raw.alt_pkey_index = alternate.pkey_index;
    raw.alt_timeout = alternate.ack_timeout.exponent();
}

/// The alternate path, if there is one. A query has no flag for that, so a path with neither a LID
/// nor a GID counts as absent.
fn alternate_from_verbs(raw: &QpAttr) -> Option<AlternatePath> {
    let address = address_from_verbs(raw.alt_ah_attr);
    let has_gid = address.global.is_some_and(|route| !route.gid.is_zero());
    (has_gid || address.lid != Lid(0)).then_some(AlternatePath {
        address,
        port: raw.alt_port_num,
        pkey_index: raw.alt_pkey_index,
        ack_timeout: Timeout::from_exponent(raw.alt_timeout),
    })
}

/// Translates an address, and leaves the port for the caller to fill in.
pub(super) fn address_to_verbs(address: AddressVector) -> AhAttr {
    let global = address.global.unwrap_or_default();
    AhAttr {
        grh: abi::GlobalRoute {
            dgid: global.gid.into(),
            flow_label: global.flow_label,
            sgid_index: global.gid_index,
            hop_limit: global.hop_limit,
            traffic_class: global.traffic_class,
        },
        dlid: address.lid.0,
        sl: address.service_level,
        src_path_bits: address.path_bits,
        static_rate: address.rate,
        is_global: address.global.is_some().into(),
        port_num: 0,
    }
}

/// The address in an `ibv_ah_attr`.
pub fn address_from_verbs(raw: AhAttr) -> AddressVector {
    AddressVector {
        lid: Lid(raw.dlid),
        service_level: raw.sl,
        path_bits: raw.src_path_bits,
        rate: raw.static_rate,
        global: (raw.is_global != 0).then_some(GlobalRoute {
            gid: Gid(raw.grh.dgid.raw),
            gid_index: raw.grh.sgid_index,
            hop_limit: raw.grh.hop_limit,
            traffic_class: raw.grh.traffic_class,
            flow_label: raw.grh.flow_label,
        }),
    }
}

#[cfg(test)]
mod tests {
    use ibcm_mad::Migration;

    use super::*;

    #[test]
    fn a_query_reports_only_what_the_type_of_queue_pair_has() {
        let wanted = QpAttributes::for_datagrams(ibcm_mad::QpState::Init, 1, 2, 0x0b1b);
        let (raw, mask) = to_verbs(&wanted);
        assert_eq!(
            mask,
            abi::IBV_QP_STATE | abi::IBV_QP_PORT | abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_QKEY
        );
        let mut datagram = of_type(abi::IBV_QPT_UD, from_verbs(&raw));
        assert_eq!(datagram.send_psn.take(), Some(Psn(0)));
        assert_eq!(datagram, wanted);
        let connected = of_type(abi::IBV_QPT_RC, from_verbs(&raw));
        assert_eq!((connected.qkey, connected.retry_count), (None, Some(0)));
    }

    #[test]
    fn an_alternate_is_set_whole_and_reported_only_if_it_leads_somewhere() {
        let routed = |gid| Some(GlobalRoute { gid: Gid([gid; 16]), ..GlobalRoute::default() });
        for (lid, global, exists) in
            [(7, None, true), (0, routed(1), true), (0, routed(0), false), (0, None, false)]
        {
            let address = AddressVector { lid: Lid(lid), global, ..AddressVector::default() };
            let ack_timeout = Timeout::from_exponent(14);
            let alternate = AlternatePath { address, port: 2, pkey_index: 3, ack_timeout };
            let mut attributes = QpAttributes::default();
            attributes.alternate = Some(alternate);
            attributes.migration = Some(Migration::Rearm);
            let (raw, mask) = to_verbs(&attributes);
            assert_eq!(mask, abi::IBV_QP_ALT_PATH | abi::IBV_QP_PATH_MIG_STATE);
            assert_eq!((raw.alt_ah_attr.port_num, raw.path_mig_state), (2, 1));
            assert_eq!(from_verbs(&raw).alternate, exists.then_some(alternate));
        }
    }
}
