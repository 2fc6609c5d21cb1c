//! The fields of a RoCE path that Linux derives, and that its peers therefore expect.

/// The flow label of a RoCE v2 connection. Devices derive the UDP source port from it, which
/// spreads connections over equal routes.
pub fn flow_label(source_port: u16, destination_port: u16) -> u32 {
    (u32::from(source_port) * 31 + u32::from(destination_port)) & 0xf_ffff
}

/// The kernel's packet priority for a type of service: its throughput and delay bits decide.
pub(crate) fn priority(type_of_service: u8) -> u32 {
    [0, 2, 6, 4][usize::from(type_of_service >> 3 & 3)]
}
