//! A port's report, as a broker passes it on.

use std::net::IpAddr;

use ibcm_mad::Pkey;
use ibcm_mad::port::{GidEntry, PortStatus};

use crate::{Error, PortReport};

impl PortReport {
    /// One of these parts.
    pub fn new(
        name: String,
        status: Option<PortStatus>,
        gids: Vec<GidEntry>,
        addresses: Vec<IpAddr>,
        pkeys: Vec<Pkey>,
        obstacle: Option<Error>,
    ) -> Self {
        Self { name, status, gids, addresses, pkeys, obstacle }
    }
}
