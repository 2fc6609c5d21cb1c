//! A port of a subnet that ibsim simulates, reached through the simulator's own sockets.

mod client;
mod pacer;
mod packet;
mod pump;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::{array, env, fmt, io};

use client::{Client, Question};
use packet::Packet;
use pump::Pump;

use super::{Envelope, GidEntry, GidKind, LinkLayer, MAD_SIZE, MadPort, PortStatus, PortTables};
use crate::{Gid, Guid, Lid, Pkey};

/// What a port has until a subnet manager gives it another.
const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

/// Why a node of a simulated subnet could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum IbsimError {
    /// Nothing listens at the simulator's sockets.
    #[error(
        "cannot open ibsim:{}: no simulator listens at {subnet:?}; \
         start ibsim, or set IBSIM_SOCKNAME to the name of its sockets", .node.escape_debug()
    )]
    NoSimulator {
        /// The node.
        node: String,
        /// The name of the sockets.
        subnet: String,
    },
    /// The simulator has no such node, or no room for a client. It does not say which.
    #[error(
        "cannot open ibsim:{}: the simulator has no such node, or has ten clients already; \
         use a name from its topology file, or stop a client", .0.escape_debug()
    )]
    NoSuchNode(String),
    /// Another program takes the node's requests.
    #[error(
        "cannot open ibsim:{}: the node is taken by a subnet manager or another program; \
         stop that one, or use another node", .0.escape_debug()
    )]
    NodeTaken(String),
    /// The simulator did not answer, or the system refused something.
    #[error("cannot open ibsim:{}: {cause}", .node.escape_debug())]
    System {
        /// The node.
        node: String,
        /// What went wrong.
        cause: io::Error,
    },
}

/// The first port of a simulated node. It carries MADs of every class.
///
/// ibsim carries no GRH, service level or P_Key, so a MAD arrives with none and with P_Key index 0.
/// It overwrites the top 16 bits of the transaction ID of everything but a response.
pub struct IbsimPort {
    node: String,
    subnet: String,
    /// The base LID and the mask of its path bits as last read, since `send` cannot wait to ask.
    lids: [AtomicU16; 2],
    pump: Arc<Pump>,
    thread: Option<JoinHandle<()>>,
    client: Client,
}

impl IbsimPort {
    /// Attaches to `node` of the simulator that `IBSIM_SOCKNAME` names, `sim` by default.
    /// If the node's last program ended without closing it, its place is taken over.
    pub fn open(node: &str) -> Result<Self, IbsimError> {
        let subnet = env::var_os("IBSIM_SOCKNAME").unwrap_or_else(|| "sim".into());
        Self::open_in(&subnet.to_string_lossy(), node)
    }

    /// The same, for the simulator whose sockets are named `subnet`.
    pub fn open_in(subnet: &str, node: &str) -> Result<Self, IbsimError> {
        let client = Client::take_node(subnet, node)?;
        let system = |cause| IbsimError::System { node: node.into(), cause };
        let pump = Arc::new(Pump::new(&client.packets).map_err(system)?);
        let shared = Arc::clone(&pump);
        let thread = ibcm_sys::spawn("ibcm-ibsim", move || shared.run());
        let port = Self {
            node: node.into(),
            subnet: subnet.into(),
            lids: Default::default(),
            pump,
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
        self.pump.overflows()
    }

    fn node_guid(&self) -> io::Result<u64> {
        Ok(u64::from_be_bytes(field(&self.client.ask(Question::NodeInfo)?, 12)))
    }
}

fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
    array::from_fn(|index| bytes[start + index])
}

impl MadPort for IbsimPort {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        if mad.bytes.len() > MAD_SIZE {
            let message = format!("a MAD has at most {MAD_SIZE} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let [base, mask] = self.lids.each_ref().map(|part| part.load(Relaxed));
        let path_bits = u16::from(mad.peer.vector.path_bits) & mask;
        self.pump.send(Packet::carrying(mad, (path_bits != 0).then_some(Lid(base | path_bits))))
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        Ok(self.pump.take().map(|packet| packet.open(self.lids[1].load(Relaxed))))
    }
}

impl AsFd for IbsimPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pump.arrived.as_fd()
    }
}

impl PortTables for IbsimPort {
    fn status(&self) -> io::Result<PortStatus> {
        let info = self.client.ask(Question::PortInfo)?;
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
        let info = self.client.ask(Question::PortInfo)?;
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
        let table = self.client.ask(Question::Pkeys)?;
        Ok(table.as_chunks().0.iter().map(|key| Pkey(u16::from_be_bytes(*key))).collect())
    }
}

impl Drop for IbsimPort {
    fn drop(&mut self) {
        self.pump.finish();
        let _a_panic_was_reported = self.thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for IbsimPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IbsimPort").field(&self.node).finish()
    }
}
