//! The fields of [`LocalHost`], and how it is opened. The sibling modules add its other methods.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, IdKey, Resolution};
use ibcm_mad::port::Envelope;
use ibcm_sys::{Mutex, Poller, Private};

use crate::addr::{ChangeWatch, NeighbourWatch, NextHop};
use crate::class::ClassPolicy;
use crate::kernel_cache::CacheEpoch;
use crate::port::{Kind, Port};
use crate::port_space::PortNumbers;
use crate::ports::{Ports, Selection};
use crate::resolvers::Resolvers;
use crate::roce::Roce;
use crate::sender::Sender;
use crate::source::Source;
use crate::{Capture, PortWrapper, Result, Settings};

/// No query waits longer for the subnet administrator, whatever its caller's timeout.
pub(super) const LONGEST_QUERY: Duration = Duration::from_secs(3600);

/// The ports of this host. Any thread may call, and only [`flush`](Self::flush) and
/// [`datagram_params`](Self::datagram_params) wait for the network.
///
/// Its owner waits on the [`poller`](Self::poller), passes each ready token to
/// [`read`](Self::read), and calls [`handle_timers`](Self::handle_timers) after each wait.
pub struct LocalHost {
    pub(super) poller: Arc<Poller>,
    pub(super) ports: Mutex<Ports>,
    /// To a soft device on loopback, other loopback addresses are other devices.
    pub(super) has_loopback_peers: bool,
    pub(super) selection: Mutex<Selection>,
    pub(super) class: Arc<ClassPolicy>,
    pub(super) changes: ChangeWatch,
    pub(super) epoch: CacheEpoch,
    /// When to scan for devices that have come or gone, and the pause before the scan after that.
    pub(super) next_scan: Mutex<Option<(Instant, Duration)>>,
    pub(super) claims_new_ports: AtomicBool,
    pub(super) sender: Sender,
    /// The port wrappers. This lock also serializes the claiming and probing of ports.
    pub(super) wrappers: Mutex<Vec<PortWrapper>>,
    pub(super) capture: Option<Arc<Capture>>,
    pub(super) numbers: Mutex<PortNumbers>,
    pub(super) roce: Roce,
    pub(super) default_tos: Option<u8>,
    /// MADs that name an alternate path, until the subnet administrator has answered about it.
    pub(super) held_mads: Mutex<Vec<(PortId, Envelope)>>,
    pub(super) igmp: Mutex<HashMap<(IdKey, Address), Private<UdpSocket>>>,
    pub(super) resolvers: Resolvers,
    pub(super) subnet_settings: ibcm_sa_client::Settings,
    pub(super) neighbours: Mutex<NeighbourWatch<Unconfirmed>>,
}

/// A resolution that still waits for its next hop to answer.
pub(super) struct Unconfirmed {
    pub id: IdKey,
    pub resolution: Resolution,
    pub next_hop: Option<NextHop>,
}

impl LocalHost {
    /// Finds the ports. No hardware port is claimed until it is used.
    pub fn open(settings: Settings) -> Result<Self> {
        let Settings { devices, is_borrowed, numbers, .. } = settings;
        let poller = Arc::new(Poller::new()?);
        let class = Arc::new(ClassPolicy::new(settings.class, settings.tracer, poller.clone()));
        let own_class = (!is_borrowed).then(|| class.clone());
        let mut selection =
            Selection { devices, class: own_class, numbers, poller: poller.clone() };
        // The watch starts before the ports are listed, so that no change is missed in between.
        let changes = ChangeWatch::open()?;
        let (ports, epoch) =
            (selection.open(settings.soft_device, settings.stand_in)?, CacheEpoch::new());
        let neighbours = NeighbourWatch::open()?;
        for descriptor in changes.descriptors() {
            Source::Changes.watch(&poller, descriptor)?;
        }
        Source::Neighbours.watch(&poller, &neighbours)?;
        let host = Self {
            ports: Mutex::new(ports.clone()),
            has_loopback_peers: ports
                .iter()
                .filter_map(|port| port.soft_address())
                .any(|ip| ip.is_loopback()),
            selection: Mutex::new(selection),
            class,
            changes,
            next_scan: Mutex::default(),
            claims_new_ports: AtomicBool::new(false),
            sender: Sender::open(&poller, &epoch)?,
            wrappers: Mutex::new(settings.wrappers),
            capture: settings.capture,
            numbers: Mutex::new(PortNumbers::new()),
            roce: Roce::open(settings.prefer_roce_v1, &epoch)?,
            resolvers: Resolvers { hosts: settings.hosts, given: settings.addresses },
            default_tos: settings.default_tos,
            subnet_settings: settings.subnet,
            held_mads: Mutex::default(),
            igmp: Mutex::default(),
            neighbours: Mutex::new(neighbours),
            epoch,
            poller,
        };
        // Devices in software are claimed at once, because nobody else would answer their MADs.
        for port in ports.iter().filter(|port| matches!(port.kind, Kind::Software(_))) {
            host.claim(port)?;
        }
        Ok(host)
    }

    /// The poller that watches all of the host's descriptors.
    pub fn poller(&self) -> &Arc<Poller> {
        &self.poller
    }

    pub(super) fn ports(&self) -> Ports {
        self.ports.lock().clone()
    }

    pub(super) fn port(&self, id: PortId) -> Result<Arc<Port>> {
        self.ports.lock().by_id(id).cloned()
    }

    pub(super) fn port_ids(&self) -> Vec<PortId> {
        self.ports().iter().map(|port| port.id).collect()
    }
}
