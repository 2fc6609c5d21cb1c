//! Checks the attributes of a queue pair's transition, for `Transport::modify`.
//!
//! The required and optional attributes follow `qp_state_table` in Linux's `core/verbs.c`. We have
//! no SQD or SQE state, and we also take the migration state on the way to RTR.

use std::io;

use ibcm_mad::QpState::{Error, Init, ReadyToReceive, ReadyToSend, Reset};
use ibcm_mad::{AlternatePath, Migration, Mtu, Psn, QpAttributes, QpState};

use super::Port;
use crate::error::invalid;

/// The most reads that a queue pair has outstanding, in each direction.
pub const READ_DEPTH: u8 = 16;

type Fields = &'static [&'static str];

const FOR_INIT: Fields = &["port", "pkey_index", "access"];
const FOR_RECEIVING: Fields =
    &["address", "mtu", "peer_qpn", "receive_psn", "responder_resources", "rnr_timer"];
const FOR_SENDING: Fields =
    &["send_psn", "initiator_depth", "ack_timeout", "retry_count", "rnr_retry_count"];
const WHILE_SENDING: Fields = &["access", "rnr_timer", "alternate", "migration"];
const FOR_DATAGRAMS: Fields = &["port", "pkey_index", "qkey"];

/// The attributes that a transition needs and those that it allows, if it can be made.
type Rules = fn(QpState, QpState) -> Option<(Fields, Fields)>;

/// The attributes of an RC queue pair after `change`, if verbs allows it.
pub fn apply(
    current: &QpAttributes,
    change: &QpAttributes,
    port: &Port,
) -> io::Result<QpAttributes> {
    apply_by(current, change, port, |from, to| match (from, to) {
        (Reset, Init) => Some((FOR_INIT, &[])),
        (Init, Init) => Some((&[], FOR_INIT)),
        (Init, ReadyToReceive) => {
            Some((FOR_RECEIVING, &["access", "pkey_index", "alternate", "migration"]))
        }
        (ReadyToReceive, ReadyToSend) => Some((FOR_SENDING, WHILE_SENDING)),
        (ReadyToSend, ReadyToSend) => Some((&[], WHILE_SENDING)),
        _ => None,
    })
}

/// The attributes of a UD queue pair after `change`, if verbs allows it.
pub fn apply_for_datagrams(
    current: &QpAttributes,
    change: &QpAttributes,
    port: &Port,
) -> io::Result<QpAttributes> {
    apply_by(current, change, port, |from, to| match (from, to) {
        (Reset, Init) => Some((FOR_DATAGRAMS, &[])),
        (Init, Init) => Some((&[], FOR_DATAGRAMS)),
        (Init, ReadyToReceive) => Some((&[], &["pkey_index", "qkey"])),
        (ReadyToReceive, ReadyToSend) => Some((&["send_psn"], &["qkey"])),
        (ReadyToSend, ReadyToSend) => Some((&[], &["qkey"])),
        _ => None,
    })
}

fn apply_by(
    current: &QpAttributes,
    change: &QpAttributes,
    port: &Port,
    rules: Rules,
) -> io::Result<QpAttributes> {
    let from = current.state.unwrap_or(Reset);
    let to = change.state.unwrap_or(from);
    let refuse = |why: &str| invalid(format!("a queue pair cannot go from {from} to {to}{why}"));
    let (required, optional): (Fields, Fields) = match (from, to) {
        (_, Reset) | (Init | ReadyToReceive | ReadyToSend | Error, Error) => (&[], &[]),
        _ => rules(from, to).ok_or_else(|| refuse(""))?,
    };

    let mut next = if to == Reset { QpAttributes::default() } else { *current };
    next.state = Some(to);
    macro_rules! take {
        ($($field:ident: $in_range:expr,)+) => {$(
            let name = stringify!($field);
            match change.$field {
                None if required.contains(&name) => return Err(refuse(&format!(" without {name}"))),
                None => {}
                Some(_) if !required.contains(&name) && !optional.contains(&name) => {
                    return Err(refuse(&format!(" and set {name}")));
                }
                value if value.is_some_and($in_range) => next.$field = value,
                Some(value) => return Err(refuse(&format!(": {name} {value:?} is out of range"))),
            }
        )+};
    }
    take! {
        port: |number| number == 1,
        pkey_index: |index| port.pkey(index).is_some(),
        access: |_| true,
        qkey: |_| true,
        address: |_| true,
        mtu: |mtu: Mtu| mtu.bytes().is_some(),
        peer_qpn: |qpn| qpn.0 <= Psn::MASK,
        receive_psn: |_| true,
        responder_resources: |depth| depth <= READ_DEPTH,
        rnr_timer: |_| true,
        send_psn: |_| true,
        initiator_depth: |depth| depth <= READ_DEPTH,
        ack_timeout: |_| true,
        retry_count: |count| count <= 7,
        rnr_retry_count: |count| count <= 7,
        alternate: |path: AlternatePath| path.port == 1 && port.pkey(path.pkey_index).is_some(),
        migration: |state| !matches!(state, Migration::Unknown(_)),
    }
    change.alternate.map(|path| port.route(&path.address)).transpose()?;
    match change.migration {
        None => {}
        Some(Migration::Migrated) if migrates(current, change) => move_to_alternate(&mut next),
        Some(Migration::Migrated) => {}
        Some(_) if next.alternate.is_none() => return Err(refuse(" and arm without alternate")),
        Some(_) => next.migration = Some(Migration::Armed),
    }
    Ok(next)
}

/// Whether `change` moves a connected queue pair to its alternate path.
pub fn migrates(current: &QpAttributes, change: &QpAttributes) -> bool {
    change.migration == Some(Migration::Migrated)
        && current.address.is_some()
        && change.alternate.or(current.alternate).is_some()
}

/// Makes the alternate path the primary one, if there is an alternate.
pub fn move_to_alternate(attributes: &mut QpAttributes) {
    if let Some(path) = attributes.alternate.take() {
        (attributes.address, attributes.port) = (Some(path.address), Some(path.port));
        attributes.pkey_index = Some(path.pkey_index);
        attributes.ack_timeout = Some(path.ack_timeout);
        attributes.migration = Some(Migration::Migrated);
    }
}
