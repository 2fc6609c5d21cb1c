//! The part of `doctor PEER` for InfiniBand. It asks the subnet administrator (SA) for a path
//! record: through the broker if that serves the port, and otherwise directly through umad.

use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::{env, io};

use ibcm::datapath::Device;
use ibcm::mad::port::{Envelope, GidKind, HardwarePort, MadAddress, MadPort, PortTables, UmadPort};
use ibcm::mad::sa::{Method, PathMask, Records, SaMad, Status};
use ibcm::{Address, Devices, Gid, IbAddress, Options, Path, PathRecord, Pkey, PortAddress};
use ibcm_host::addr::{Ipoib, pkey_for_gid, sa_address};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::finding::{Finding, Fix, shell_quote};
use super::peer::Origin;
use super::port::name_of;

const TRIES: u64 = 3;
const TIMEOUT: Duration = Duration::from_secs(2);

impl Origin<'_> {
    fn on_infiniband(&self) -> impl Iterator<Item = (&HardwarePort, Gid)> {
        let first_entries = self.ports.iter().filter_map(|port| Some((port, port.gid(0).ok()??)));
        first_entries
            .filter(|(_, it)| it.kind == GidKind::InfiniBand)
            .map(|(port, it)| (port, it.gid))
    }

    pub fn has_infiniband(&self) -> bool {
        self.on_infiniband().next().is_some()
    }

    /// A local port with the peer's subnet prefix, and its GID. A port that has a subnet manager is
    /// preferred.
    pub fn in_subnet(&self, peer: Gid) -> Option<(&HardwarePort, Gid)> {
        let is_idle = |port: &HardwarePort| port.status().is_ok_and(|status| status.sm_lid.0 == 0);
        let near = self.on_infiniband().filter(|(_, gid)| gid.0[..8] == peer.0[..8]);
        near.min_by_key(|(port, _)| is_idle(port))
    }

    pub fn by_gid(&self, peer: Gid, ipoib: Option<Ipoib>, resolver: &str) -> Vec<Finding> {
        let near = match ipoib {
            Some(ipoib) => self.on_infiniband().find(|&(_, gid)| gid == ipoib.gid),
            None => self.in_subnet(peer),
        };
        let Some((port, source)) = near else {
            let text = format!("no InfiniBand port of ours is in the subnet of {peer}");
            return vec![Finding::fault("gid", text, Fix::as_user("rdma link show"))];
        };
        let pkeys = port.pkeys().unwrap_or_default();
        let pkey = ipoib.map_or_else(|| pkey_for_gid(&pkeys, Pkey::DEFAULT), |ipoib| ipoib.pkey);
        let path = if self.machine.broker.serves(&name_of(port)).is_some() {
            self.ask_broker(port, IbAddress { pkey, ..IbAddress::new(peer, 0) }.into())
        } else {
            ask_port(port, &pkeys, path_query(source, peer, pkey))
                .map_err(|error| error.to_string())
        };
        let text = format!("{peer} ({resolver}), from {source} on {}", name_of(port));
        vec![Finding::fact("gid", text), path_finding(port, path)]
    }

    /// Checks a peer that only ibcm's own ARP or neighbour discovery can find, which only the
    /// port's owner can send. Returns `None` if the peer is not such a one.
    pub fn by_own_arp(&self, peer: IpAddr) -> Option<Vec<Finding>> {
        let (port, _) = self.on_infiniband().next()?;
        let mut ours = self.context.global().addresses.clone();
        if ours.is_empty() {
            let list = env::var("IBCM_ADDRESS").unwrap_or_default();
            ours.extend(list.split(',').filter_map(|own| own.parse::<PortAddress>().ok()));
        }
        let is_served = self.machine.broker.serves(&name_of(port)).is_some();
        // The broker has addresses of its own, which we do not know.
        let has_no_other_way = is_served && self.on_infiniband().count() == self.ports.len();
        if !has_no_other_way && !ours.iter().any(|own| own.contains(peer)) {
            return None;
        }
        Some(vec![if is_served {
            path_finding(port, self.ask_broker(port, (peer, 0).into()))
        } else {
            let text = "not checked: asking for its GID by ARP takes the port, which this does";
            Finding::warning("neighbour", text, Fix::as_user(format!("ibcmctl path {peer}")))
        }])
    }

    /// Resolves a route through the broker. A stack takes no CM class on a port that the broker
    /// serves, so the doctor may open one.
    fn ask_broker(&self, port: &HardwarePort, peer: Address) -> Result<Path, String> {
        let only = Devices::Hardware { name: port.device().into(), port: Some(port.number()) };
        let stack = self.context.open_with(self.context.builder().devices(only));
        let options = Options::new().timeout(TIMEOUT * TRIES as u32);
        let route = stack.map_err(|error| error.to_string())?.route(peer, &options);
        route.map(|route| route.path()).map_err(|error| error.to_string())
    }
}

fn path_finding(port: &HardwarePort, path: Result<Path, String>) -> Finding {
    match path {
        Ok(path) => Finding::fact(
            "path",
            format!(
                "LID {} to {}, P_Key {}, MTU {}, service level {}",
                path.source_lid, path.destination_lid, path.pkey, path.mtu, path.service_level
            ),
        ),
        Err(why) => {
            let list = format!(
                "saquery -C {} -P {} NodeRecord",
                shell_quote(port.device()),
                port.number()
            );
            Finding::fault("path", why, Fix::as_root(list))
        }
    }
}

pub fn path_query(source: Gid, destination: Gid, pkey: Pkey) -> SaMad {
    let mut record = PathRecord { reversible: true, path_count: 1, ..PathRecord::default() };
    record.path = Path { source, destination, pkey, ..record.path };
    let ends = PathMask::SOURCE | PathMask::DESTINATION | PathMask::PKEY;
    let mask = ends | PathMask::REVERSIBLE | PathMask::PATH_COUNT;
    SaMad::request(0, Method::Get, mask.bits(), record)
}

fn ask_port(port: &HardwarePort, pkeys: &[Pkey], path_query: SaMad) -> io::Result<Path> {
    let open = || UmadPort::open_sa(port).map_err(io::Error::other);
    let mut mads = open()?;
    if mads.receives_reports() {
        // Only one process can receive the SA's Reports. A second open does not get them, and
        // dropping the first frees them for others.
        mads = open()?;
    }
    let attributes =
        Device::open_verbs(port.device()).ok().and_then(|it| it.query_port(port.number()));
    let own = port.gid(0)?.map(|entry| entry.gid);
    let sa = sa_address(
        &port.status()?,
        pkeys,
        own.filter(|_| attributes.is_some_and(|it| it.needs_grh)),
    );
    let sa = sa.ok_or_else(|| io::Error::other("the port has no subnet manager"))?;
    ask(&mads, sa, path_query, TIMEOUT)
}

pub fn ask(
    mads: &impl MadPort,
    sa: MadAddress,
    path_query: SaMad,
    timeout: Duration,
) -> io::Result<Path> {
    for transaction_id in 1..=TRIES {
        let bytes = SaMad { transaction_id, ..path_query.clone() }.encode();
        mads.send(&Envelope { peer: sa, bytes })?;
        let deadline = Instant::now() + timeout;
        loop {
            let mad = mads.receive()?;
            match mad.and_then(|mad| SaMad::parse(&mad.bytes).ok()) {
                Some(SaMad { status: Status::Success, records: Records::Paths(paths), .. })
                    if !paths.is_empty() =>
                {
                    return Ok(paths[0].path);
                }
                Some(SaMad { status, .. }) if !status.is_busy() => {
                    return Err(io::Error::other(format!(
                        "the subnet administrator has no path ({status}); check the GID and partition"
                    )));
                }
                _ => {}
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
            let left = Timespec::try_from(left).ok();
            let _ = poll(&mut [PollFd::new(mads, PollFlags::IN)], left.as_ref());
        }
    }
    Err(io::Error::other("the subnet administrator does not answer; check that its host is up"))
}
