//! Choosing from an InfiniBand port's P_Key table, and addressing its subnet administrator.
//!
//! These are pure functions of a port's tables. `Port` calls them with its cached copies.

use ibcm_mad::port::{MadAddress, PortState, PortStatus};
use ibcm_mad::{AddressVector, Gid, GlobalRoute, Lid, Pkey, Qpn};

/// The GUID at which every subnet's administrator answers (`IB_SA_WELL_KNOWN_GUID`).
const SA_GUID: u64 = 0x0200_0000_0000_0002;

/// The index of the best entry for a partition: a full member's, or else a limited one's.
pub fn pkey_index(table: &[Pkey], pkey: Pkey) -> Option<u16> {
    let entries = (0..).zip(table).filter(|(_, it)| it.is_valid() && it.same_partition(pkey));
    entries.min_by_key(|(_, entry)| !entry.is_full()).map(|(index, _)| index)
}

/// The partition for an IP address that names none. It is that of entry 0, as IPoIB chooses it. If
/// entry 0 is empty, or is the limited default P_Key, which reaches only the subnet manager, it is
/// the first partition of which the port is a full member.
pub fn usual_pkey(table: &[Pkey]) -> Pkey {
    let mut valid = table.iter().filter(|pkey| pkey.is_valid());
    let first_entry = table.first().filter(|it| it.is_valid() && !it.same_partition(Pkey::DEFAULT));
    let chosen = first_entry.or(valid.clone().find(|pkey| pkey.is_full())).or(valid.next());
    chosen.map_or(Pkey::DEFAULT, |pkey| pkey.as_full())
}

/// The partition of an AF_IB address. One that names none has the default P_Key, which stands for
/// the [usual](usual_pkey) partition unless the port is a full member of the default one.
pub fn pkey_for_gid(table: &[Pkey], given: Pkey) -> Pkey {
    if given != Pkey::DEFAULT || table.contains(&Pkey::DEFAULT) { given } else { usual_pkey(table) }
}

/// Where a port's subnet administrator is, if it has one. A port that needs a GRH gives its own GID
/// as `global_from`. It agrees with Linux's `update_sm_ah`.
pub fn sa_address(
    status: &PortStatus,
    pkeys: &[Pkey],
    global_from: Option<Gid>,
) -> Option<MadAddress> {
    let global = global_from.map(|Gid(mut gid)| {
        gid[8..].copy_from_slice(&SA_GUID.to_be_bytes());
        GlobalRoute { gid: Gid(gid), ..GlobalRoute::default() }
    });
    let (lid, service_level) = (status.sm_lid, status.sm_service_level);
    (status.state == PortState::Active && lid != Lid(0)).then(|| MadAddress {
        vector: AddressVector { lid, service_level, global, ..AddressVector::default() },
        qpn: Qpn::GENERAL_SERVICES,
        pkey_index: pkey_index(pkeys, Pkey::DEFAULT).unwrap_or(0),
    })
}

#[cfg(test)]
#[test]
fn the_usual_partition_is_entry_0_or_else_the_first_full_membership() {
    for (table, by_ip, by_gid) in [
        (&[0xffff, 0x8042][..], 0xffff, 0xffff),
        (&[0x8042, 0x7fff], 0x8042, 0x8042),
        (&[0x8042, 0xffff], 0x8042, 0xffff),
        (&[0x0042, 0x8043], 0x8042, 0x8042),
        (&[0x7fff, 0x0041, 0x8042], 0x8042, 0x8042),
        (&[0x8000, 0x7fff, 0x8042], 0x8042, 0x8042),
        (&[0x7fff, 0x0042], 0xffff, 0xffff),
        (&[], 0xffff, 0xffff),
    ] {
        let table: Vec<_> = table.iter().copied().map(Pkey).collect();
        let chosen = [usual_pkey(&table), pkey_for_gid(&table, Pkey::DEFAULT)];
        assert_eq!(chosen, [by_ip, by_gid].map(Pkey), "{table:?}");
        assert_eq!(pkey_for_gid(&table, Pkey(0x7fff)), Pkey(0x7fff));
    }
}
