//! The settings of a `LocalHost`. A stack fills them in from its options, and `ibcmd` from its
//! flags.

use std::sync::Arc;

use crate::addr::{Hosts, PortAddress};
use ibcm_cm_core::PortId;
use ibcm_mad::port::MadPort;
use ibcm_mad::tracer::{TraceError, Tracer};

use crate::{Capture, ClassChoice, Devices, SoftwarePort};

/// Puts something around each port's MADs, such as faults or a tap.
pub type PortWrapper = Box<dyn Fn(Arc<dyn MadPort>) -> Arc<dyn MadPort> + Send + Sync>;

/// For tests: makes a device in software behave as an adapter does.
pub type StandIn = Box<dyn Fn(SoftwarePort) -> SoftwarePort + Send + Sync>;

/// Reads a type of service as people write it: `104` or `0x68`.
pub fn parse_tos(text: &str) -> Result<u8, String> {
    let digits = text.trim().to_lowercase();
    let parsed =
        digits.strip_prefix("0x").map_or(digits.parse(), |hex| u8::from_str_radix(hex, 16));
    parsed.map_err(|_| format!("{text:?} is no type of service; give DSCP × 4, from 0 to 255"))
}

/// What a [`LocalHost`](crate::LocalHost) is opened with.
#[derive(Default)]
#[non_exhaustive]
pub struct Settings {
    /// Which ports to use.
    pub devices: Devices,
    /// Whether to connect by RoCE v1 where a port has both versions and no gateway is in the way.
    pub prefer_roce_v1: bool,
    /// What to do about the standard version of the CM class.
    pub class: ClassChoice,
    /// A tracer attached in advance, for a process that drops its privileges before it claims a
    /// port.
    pub tracer: Option<Result<Tracer, TraceError>>,
    /// On RoCE, the type of service of connections that set none, in place of the kernel's.
    pub default_tos: Option<u8>,
    /// Addresses for the first InfiniBand port.
    pub addresses: Vec<PortAddress>,
    /// The GIDs of hosts on InfiniBand.
    pub hosts: Hosts,
    /// The settings of the subnet administrator's client.
    pub subnet: ibcm_sa_client::Settings,
    /// The capture that records every MAD. It sits between the port and the wrappers.
    pub capture: Option<Arc<Capture>>,
    /// The numbers that hardware ports of these names are to have.
    pub numbers: Vec<(PortId, String)>,
    /// Whether a broker has the ports. The host then has only those in `numbers`, takes no CM
    /// class, and serves to open devices, to notice changes, and to find paths on RoCE.
    pub is_borrowed: bool,
    /// The wrappers around each port's MADs. The first is the innermost.
    pub wrappers: Vec<PortWrapper>,
    /// For tests: changes each port in software as it is opened.
    pub stand_in: Option<StandIn>,
    /// An open soft device, which is used if `devices` names a soft device.
    pub soft_device: Option<Arc<ibcm_softroce::SoftDevice>>,
}
