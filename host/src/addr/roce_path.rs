//! The fields of a RoCE path that Linux derives, and that its peers therefore expect.

/// The flow label of a RoCE v2 connection, as in Linux's `cma_get_roce_udp_flow_label`. Devices
/// derive the UDP source port from it, which spreads connections over equal routes.
pub fn flow_label(source_port: u16, destination_port: u16) -> u32 {
    (u32::from(source_port) * 31 + u32::from(destination_port)) & 0xf_ffff
}
