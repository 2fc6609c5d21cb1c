//! A port of a subnet that ibsim simulates, reached through the simulator's own sockets.
//!
//! It lets ibcm run against a real OpenSM with no adapter. `client` attaches to a node, `worker`
//! moves the packets, `packet` has their format, and `sa_throttle` paces the queries to the SA.

mod client;
mod error;
mod packet;
mod sa_throttle;
mod worker;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::{env, fmt, io};

use client::{Client, ControlType};
pub use error::IbsimError;
use packet::{Packet, field};
use worker::Worker;

use super::{Envelope, GidEntry, GidKind, LinkLayer, MAD_SIZE, MadPort, PortStatus, PortTables};
use crate::{Gid, Guid, Lid, Pkey};

/// The subnet prefix that a port has until a subnet manager gives it another.
const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

/// The first port of a simulated node. It carries MADs of every class.
///
/// ibsim carries no GRH, service level or P_Key, so a MAD arrives with none and with P_Key index 0.
/// It overwrites the top 16 bits of the transaction ID of everything but a response.
pub struct IbsimPort {
    node: String,
    subnet: String,
    /// The base LID and the mask of its path bits as last read, since `send` cannot wait to ask.
    lids: [AtomicU16; 2],
    worker: Arc<Worker>,
    thread: Option<JoinHandle<()>>,
    client: Client,
}

impl IbsimPort {
    /// Attaches to `node` of the simulator that `IBSIM_SOCKNAME` names, `sim` by default.
    /// If the node's last program ended without closing it, its slot is taken over.
    pub fn open(node: &str) -> Result<Self, IbsimError> {
        let subnet = env::var_os("IBSIM_SOCKNAME").unwrap_or_else(|| "sim".into());
        Self::open_in(&subnet.to_string_lossy(), node)
    }

    /// Attaches to `node` of the simulator whose sockets are named `subnet`.
    pub fn open_in(subnet: &str, node: &str) -> Result<Self, IbsimError> {
        let client = Client::take_node(subnet, node)?;
        let system = |cause| IbsimError::System { node: node.into(), cause };
        let worker = Arc::new(Worker::new(&client.packets).map_err(system)?);
        let shared = Arc::clone(&worker);
        let thread = ibcm_sys::spawn("ibcm-ibsim", move || shared.run());
        let port = Self {
            node: node.into(),
            subnet: subnet.into(),
            lids: Default::default(),
            worker,
            thread: Some(thread.map_err(system)?),
            client,
        };
        port.status().map_err(system)?;
        Ok(port)
    }

    /// The name of the simulator's sockets.
    pub fn subnet(&self) -> &str {
        &self.subnet
    }

    /// How many MADs were lost, in either direction, because too many were waiting.
    pub fn overflows(&self) -> u64 {
        self.worker.overflows()
    }

    fn node_guid(&self) -> io::Result<u64> {
        Ok(u64::from_be_bytes(field(&self.client.control(ControlType::NodeInfo)?, 12)))
    }
}

impl MadPort for IbsimPort {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        if mad.bytes.len() > MAD_SIZE {
            let message = format!("a MAD has at most {MAD_SIZE} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let [base, mask] = self.lids.each_ref().map(|part| part.load(Relaxed));
        let path_bits = u16::from(mad.peer.vector.path_bits) & mask;
        self.worker
            .send(Packet::from_envelope(mad, (path_bits != 0).then_some(Lid(base | path_bits))))
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.worker.take().map(|packet| packet.envelope(self.lids[1].load(Relaxed))))
    }
}

impl AsFd for IbsimPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.worker.arrived.as_fd()
    }
}

impl PortTables for IbsimPort {
    fn status(&self) -> io::Result<PortStatus> {
        let info = self.client.control(ControlType::PortInfo)?;
        let status = PortStatus {
            state: (info[32] & 0xf).into(),
            link_layer: LinkLayer::InfiniBand,
            node_guid: Guid(self.node_guid()?),
            mtu: (info[36] >> 4).into(),
            lid: Lid(u16::from_be_bytes(field(&info, 16))),
            lid_mask_bits: info[34] & 7,
            sm_lid: Lid(u16::from_be_bytes(field(&info, 18))),
            sm_service_level: info[36] & 0xf,
        };
        self.lids[0].store(status.lid.0, Relaxed);
        self.lids[1].store((1 << status.lid_mask_bits) - 1, Relaxed);
        Ok(status)
    }

    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
        if index != 0 {
            return Ok(None);
        }
        let info = self.client.control(ControlType::PortInfo)?;
        let prefix = match u64::from_be_bytes(field(&info, 8)) {
            0 => DEFAULT_PREFIX,
            prefix => prefix,
        };
        // ibsim counts a port's GUID up from its node's, and leaves it out of this NodeInfo.
        let guid = self.node_guid()?.wrapping_add(info[28].into());
        let gid = Gid((u128::from(prefix) << 64 | u128::from(guid)).to_be_bytes());
        Ok(Some(GidEntry { index, gid, kind: GidKind::InfiniBand, interface: None }))
    }

    fn last_gid_index(&self) -> u8 {
        0
    }

    fn pkeys(&self) -> io::Result<Vec<Pkey>> {
        let table = self.client.control(ControlType::Pkeys)?;
        Ok(table.as_chunks().0.iter().map(|key| Pkey(u16::from_be_bytes(*key))).collect())
    }
}

impl Drop for IbsimPort {
    fn drop(&mut self) {
        self.worker.finish();
        if let Some(thread) = self.thread.take() {
            // A panic of the thread has been reported already.
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for IbsimPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IbsimPort").field(&self.node).finish()
    }
}
