//! Explains a transition that a device refused with a bare error number.
//!
//! `QpControl::modify` calls this only after a refusal, so the tables here never block a
//! transition. They agree with `qp_state_table`, which `ib_modify_qp_is_ok` checks in Linux, except
//! that they lack the move from SQE to RTS for RC, which never enters SQE.

use std::io;

use ibcm_mad::{Psn, QpAttributes, QpState};
use rustix::io::Errno;

use crate::Error;
use crate::backend::Limits;

/// The names of fields of `QpAttributes`.
type FieldNames = &'static [&'static str];

pub(super) fn explain(
    rules: fn(QpState, QpState) -> Option<(FieldNames, FieldNames)>,
    from: QpState,
    attributes: &QpAttributes,
    limits: &Limits,
    cause: &io::Error,
) -> Error {
    let to = attributes.state.unwrap_or(from);
    let Some((required, optional)) = rules(from, to) else {
        let reason = "no such transition exists; the order is RESET, INIT, RTR, RTS".into();
        return Error::Transition { from, to, reason };
    };
    let present = present(attributes);
    let missing = required.iter().filter(|name| !present.contains(name));
    let extra = present.iter().filter(|name| !required.contains(name) && !optional.contains(name));
    let faults: Vec<_> = (missing.map(|name| format!("{name} is missing")))
        .chain(extra.map(|name| format!("{name} is not allowed")))
        .chain(too_large(attributes, limits))
        .collect();
    let reason = match Errno::from_io_error(cause) {
        _ if !faults.is_empty() => faults.join(", "),
        Some(Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH)
            if attributes.address.is_some() || attributes.alternate.is_some() =>
        {
            format!("the peer's address cannot be reached: {cause}")
        }
        _ if present.is_empty() => cause.to_string(),
        _ => format!("the device refused one of {}: {cause}", present.join(", ")),
    };
    Error::Transition { from, to, reason: reason.into() }
}

/// The attributes that a transition of an RC queue pair needs, and those that it also allows.
pub(super) fn connected(from: QpState, to: QpState) -> Option<(FieldNames, FieldNames)> {
    use QpState::{Init, ReadyToReceive, ReadyToSend, Reset, SendQueueDrained};
    const WHILE_SENDING: FieldNames = &["access", "rnr_timer", "alternate", "migration"];
    const WHILE_DRAINED: FieldNames = &[
        "port",
        "pkey_index",
        "address",
        "ack_timeout",
        "retry_count",
        "rnr_retry_count",
        "initiator_depth",
        "responder_resources",
        "access",
        "rnr_timer",
        "alternate",
        "migration",
    ];
    Some(match (from, to) {
        (Reset, Init) => (&["port", "pkey_index", "access"], &[]),
        (Init, Init) => (&[], &["port", "pkey_index", "access"]),
        (Init, ReadyToReceive) => (
            &["address", "mtu", "peer_qpn", "receive_psn", "responder_resources", "rnr_timer"],
            &["pkey_index", "access", "alternate"],
        ),
        (ReadyToReceive, ReadyToSend) => (
            &["send_psn", "initiator_depth", "ack_timeout", "retry_count", "rnr_retry_count"],
            WHILE_SENDING,
        ),
        (ReadyToSend | SendQueueDrained, ReadyToSend) => (&[], WHILE_SENDING),
        (SendQueueDrained, SendQueueDrained) => (&[], WHILE_DRAINED),
        (ReadyToSend, SendQueueDrained) | (_, Reset) => (&[], &[]),
        (from, QpState::Error) if from != Reset => (&[], &[]),
        _ => return None,
    })
}

/// The attributes that a transition of a UD queue pair needs, and those that it also allows.
pub(super) fn datagram(from: QpState, to: QpState) -> Option<(FieldNames, FieldNames)> {
    use QpState::{Init, ReadyToReceive, ReadyToSend, Reset, SendQueueDrained, SendQueueError};
    Some(match (from, to) {
        (Reset, Init) => (&["port", "pkey_index", "qkey"], &[]),
        (Init, Init) => (&[], &["port", "pkey_index", "qkey"]),
        (Init, ReadyToReceive) | (SendQueueDrained, SendQueueDrained) => {
            (&[], &["pkey_index", "qkey"])
        }
        (ReadyToReceive, ReadyToSend) => (&["send_psn"], &["qkey"]),
        (ReadyToSend | SendQueueDrained | SendQueueError, ReadyToSend) => (&[], &["qkey"]),
        (ReadyToSend, SendQueueDrained) | (_, Reset) => (&[], &[]),
        (from, QpState::Error) if from != Reset => (&[], &[]),
        _ => return None,
    })
}

fn present(attributes: &QpAttributes) -> Vec<&'static str> {
    macro_rules! names {
        ($($field:ident)+) => { [$(attributes.$field.map(|_| stringify!($field))),+] };
    }
    let names = names!(
        port pkey_index access qkey address mtu peer_qpn receive_psn responder_resources rnr_timer
        send_psn initiator_depth ack_timeout retry_count rnr_retry_count alternate migration
    );
    names.into_iter().flatten().collect()
}

fn too_large(attributes: &QpAttributes, limits: &Limits) -> impl Iterator<Item = String> {
    let small = |name, value: Option<u8>, max: u8| (name, value.map(u32::from), u32::from(max));
    [
        ("peer_qpn", attributes.peer_qpn.map(|qpn| qpn.0), Psn::MASK),
        ("receive_psn", attributes.receive_psn.map(|psn| psn.0), Psn::MASK),
        ("send_psn", attributes.send_psn.map(|psn| psn.0), Psn::MASK),
        small("responder_resources", attributes.responder_resources, limits.responder_resources),
        small("initiator_depth", attributes.initiator_depth, limits.initiator_depth),
        small("retry_count", attributes.retry_count, 7),
        small("rnr_retry_count", attributes.rnr_retry_count, 7),
    ]
    .into_iter()
    .filter_map(|(name, value, max)| {
        let value = value.filter(|&value| value > max)?;
        Some(format!("{name} is {value} but at most {max} is possible"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drained_queue_pair_may_change_its_path_and_any_may_be_reset() {
        let drained = QpState::SendQueueDrained;
        let (required, optional) = connected(drained, drained).unwrap();
        assert!(required.is_empty() && optional.contains(&"address") && !optional.contains(&"mtu"));
        for rules in [connected, datagram] {
            assert_eq!(rules(QpState::Error, QpState::Reset), Some((&[][..], &[][..])));
        }
    }
}
