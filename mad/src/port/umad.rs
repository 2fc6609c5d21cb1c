//! The `MadPort` of a real adapter: the kernel's ib_umad, through `/dev/infiniband/umadN`.
//!
//! An ioctl registers an agent for a management class, and each `read` or `write` then carries one
//! MAD behind a header. The kernel's side is `drivers/infiniband/core/user_mad.c`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use ibcm_sys::Private;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Envelope, HardwarePort, MAD_SIZE, MadAddress, MadPort};
use crate::header::BASE_VERSION;
use crate::{AddressVector, Gid, GlobalRoute, Lid, Qpn, cm, sa};

const ABI_VERSION: u32 = 5;
const REGISTER_AGENT: Opcode = opcode::read_write::<Registration>(0x1b, 4);

/// How many agents we send through. The kernel refuses a MAD while another with its transaction ID
/// is unsent, as when REP follows MRA (Linux: `is_duplicate`). Each agent has IDs of its own, so
/// the next one takes the MAD.
const SEND_AGENTS: usize = 8;

/// How late a response of the SA can be. The kernel delivers one only while it awaits it.
const SA_TIMEOUT_MS: u32 = 10_000;

/// `ib_user_mad_reg_req2`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Registration {
    agent: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    reserved: u16,
    flags: u32,
    methods: [u64; 2],
    oui: u32,
    rmpp_version: u8,
    reserved_2: [u8; 3],
}

impl Registration {
    fn for_cm(class_version: u8) -> Self {
        let methods = [1 << cm::METHOD_SEND, 0];
        Self { class: cm::CLASS, class_version, methods, ..Self::default() }
    }
}

/// `ib_user_mad_hdr`, which precedes each MAD that is read or written.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct UserHeader {
    agent: u32,
    status: u32,
    timeout_ms: u32,
    retries: u32,
    length: u32,
    qpn: U32,
    qkey: U32,
    lid: U16,
    service_level: u8,
    path_bits: u8,
    has_grh: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: U32,
    pkey_index: u16,
    reserved: [u8; 6],
}

/// What is written for a MAD of the usual size.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Frame {
    header: UserHeader,
    mad: [u8; MAD_SIZE],
}

/// Why a port's MADs cannot be ours.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum UmadError {
    /// The device speaks iWARP.
    #[error(
        "it is an iWARP device, which connects by TCP and has no MADs; use a RoCE or InfiniBand device"
    )]
    Iwarp,
    /// ib_umad is not loaded.
    #[error("the ib_umad module is not loaded; run `modprobe ib_umad`")]
    ModuleMissing,
    /// ib_umad has an interface that we do not know.
    #[error(
        "the kernel's umad ABI is version {0}, and only version {ABI_VERSION} is supported; update ibcm"
    )]
    AbiVersion(u32),
    /// The device node is absent.
    #[error("{} does not exist; in a container, pass /dev/infiniband in", .0.display())]
    NodeMissing(PathBuf),
    /// We may not open the device node.
    #[error("no permission to open {node}; use the port through ibcmd, run as root, or grant access with `setfacl -m u:$USER:rw {node}`", node = .0.display())]
    Permission(PathBuf),
    /// ib_cm owns the CM class.
    #[error(
        "the kernel's ib_cm module owns its CM class; run beside it, with no `--own-class` or \
         IBCM_OWN_CLASS; or unload it and its users, with `modprobe -r rdma_ucm ib_ipoib ib_cm`; \
         or start `ibcmd --device NAME` before it loads, which leaves it the other devices"
    )]
    KernelCm,
    /// Another process owns the CM class.
    #[error("another process owns its CM class, which Linux gives to one only; find it with `fuser -v {}`, or let both share the port through ibcmd", .0.display())]
    Taken(PathBuf),
    /// Anything else.
    #[error("cannot open its umad device: {0}")]
    Io(#[from] io::Error),
}

/// One management class of a hardware port, which is ours until this is dropped.
pub struct UmadPort {
    receiver: Private<OwnedFd>,
    // On RoCE a write can wait a second for the neighbour, and holds up reads on its descriptor.
    sender: Private<OwnedFd>,
    send_agents: Vec<u32>,
    receives_reports: bool,
}

impl UmadPort {
    /// Claims the CM class of `port`.
    pub fn claim_cm(port: &HardwarePort) -> Result<Self, UmadError> {
        Self::claim_cm_version(port, cm::CLASS_VERSION)
    }

    /// Claims [our own version](cm::BESIDE_KERNEL_VERSION) of the CM class, and not the standard
    /// one.
    pub fn claim_cm_beside_kernel(port: &HardwarePort) -> Result<Self, UmadError> {
        Self::claim_cm_version(port, cm::BESIDE_KERNEL_VERSION)
    }

    /// Claims our own version of the CM class as well, and says whether that was free.
    pub fn claim_beside_kernel_too(&self) -> bool {
        register(&self.receiver, Registration::for_cm(cm::BESIDE_KERNEL_VERSION)).is_ok()
    }

    fn claim_cm_version(port: &HardwarePort, class_version: u8) -> Result<Self, UmadError> {
        let node = node_of(port)?;
        let receiver = open(&node)?;
        register(&receiver, Registration::for_cm(class_version)).map_err(|errno| match errno {
            // EINVAL means that the class version has an owner (Linux: `method_in_use`).
            Errno::INVAL if class_version == cm::CLASS_VERSION && port.has_kernel_cm() => {
                UmadError::KernelCm
            }
            Errno::INVAL => UmadError::Taken(node.clone()),
            other => UmadError::Io(other.into()),
        })?;
        let sender = open(&node)?;
        let send_agents = (0..SEND_AGENTS).map(|_| register(&sender, Registration::default()));
        let send_agents = send_agents.collect::<Result<_, _>>().map_err(io::Error::from)?;
        Ok(Self { receiver, sender, send_agents, receives_reports: false })
    }

    /// Opens `port` for asking the SA, which any number of processes can do at once.
    ///
    /// A resend needs a transaction ID of its own: the kernel refuses one that it is waiting on.
    pub fn open_sa(port: &HardwarePort) -> Result<Self, UmadError> {
        let receiver = open(&node_of(port)?)?;
        let client = Registration {
            class: sa::CLASS,
            class_version: sa::CLASS_VERSION,
            rmpp_version: sa::RMPP_VERSION,
            ..Registration::default()
        };
        let methods = [1 << u8::from(sa::Method::Report), 0];
        let (agent, receives_reports) =
            match register(&receiver, Registration { methods, ..client }) {
                Err(Errno::INVAL) => (register(&receiver, client), false),
                outcome => (outcome, true),
            };
        let send_agents = vec![agent.map_err(io::Error::from)?];
        // A response goes to the agent that asked.
        Ok(Self {
            sender: Private::open(|| receiver.try_clone())?,
            receiver,
            send_agents,
            receives_reports,
        })
    }

    /// Whether the SA's Reports arrive here. Linux gives a port's to one process only.
    pub fn receives_reports(&self) -> bool {
        self.receives_reports
    }

    /// Writes a frame through the first agent that takes it.
    fn write(&self, frame: &mut [u8]) -> Result<(), Errno> {
        const AGENT: usize = std::mem::offset_of!(UserHeader, agent);
        for agent in &self.send_agents {
            frame[AGENT..][..size_of::<u32>()].copy_from_slice(agent.as_bytes());
            match retry_on_intr(|| rustix::io::write(&self.sender, frame)) {
                Err(Errno::INVAL) => {}
                outcome => return outcome.map(drop),
            }
        }
        Err(Errno::INVAL)
    }

    /// Reads one frame, or gives the length that it needs. It then stays in the kernel's queue.
    fn read(&self, frame: &mut [u8]) -> Result<ReadResult, Errno> {
        let outcome = retry_on_intr(|| rustix::io::read(&self.receiver, &mut *frame));
        let length = match outcome {
            Err(Errno::NOSPC) => frame.len(),
            outcome => outcome?,
        };
        let (header, bytes) =
            UserHeader::read_from_prefix(&frame[..length]).map_err(|_| Errno::PROTO)?;
        Ok(match outcome {
            Err(_) => ReadResult::TooLong(size_of::<UserHeader>() + header.length as usize),
            Ok(_) if header.status != 0 => ReadResult::TimedOut,
            Ok(_) => ReadResult::Mad(Envelope { peer: header.peer(), bytes: bytes.to_vec() }),
        })
    }
}

enum ReadResult {
    Mad(Envelope),
    /// The kernel has stopped waiting for a response.
    TimedOut,
    TooLong(usize),
}

/// How long the kernel is to await a response to this MAD. Only a request to the SA has one. The
/// kernel never resends: that is left to us.
fn timeout_ms(mad: &[u8]) -> u32 {
    match *mad {
        [BASE_VERSION, sa::CLASS, _, method, ..] if !sa::Method::from(method).is_response() => {
            SA_TIMEOUT_MS
        }
        _ => 0,
    }
}

fn node_of(port: &HardwarePort) -> Result<PathBuf, UmadError> {
    if port.is_iwarp()? {
        return Err(UmadError::Iwarp);
    }
    match port.umad_abi_version()? {
        Some(ABI_VERSION) => {}
        Some(other) => return Err(UmadError::AbiVersion(other)),
        None => return Err(UmadError::ModuleMissing),
    }
    let name = port
        .umad_name()?
        .ok_or_else(|| io::Error::other("the kernel offers none for this port"))?;
    Ok(Path::new("/dev/infiniband").join(name))
}

fn open(node: &Path) -> Result<Private<OwnedFd>, UmadError> {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Private::open(|| rustix::fs::open(node, flags, Mode::empty())).map_err(|errno| match errno {
        Errno::ACCESS | Errno::PERM => UmadError::Permission(node.to_owned()),
        Errno::NOENT => UmadError::NodeMissing(node.to_owned()),
        other => UmadError::Io(other.into()),
    })
}

fn register(node: &OwnedFd, wanted: Registration) -> Result<u32, Errno> {
    let mut registration = Registration { qpn: Qpn::GENERAL_SERVICES.0, ..wanted };
    // SAFETY: this opcode reads and writes exactly one `ib_user_mad_reg_req2`.
    unsafe { ioctl(node, Updater::<REGISTER_AGENT, _>::new(&mut registration)) }?;
    Ok(registration.agent)
}

impl UserHeader {
    fn for_send(mad: &Envelope) -> Self {
        let peer = &mad.peer;
        let global = peer.vector.global.unwrap_or_default();
        Self {
            timeout_ms: timeout_ms(&mad.bytes),
            qpn: peer.qpn.0.into(),
            lid: peer.vector.lid.0.into(),
            service_level: peer.vector.service_level,
            path_bits: peer.vector.path_bits,
            has_grh: peer.vector.global.is_some().into(),
            gid_index: global.gid_index,
            hop_limit: global.hop_limit,
            traffic_class: global.traffic_class,
            gid: global.gid.0,
            flow_label: global.flow_label.into(),
            pkey_index: peer.pkey_index,
            ..Self::new_zeroed()
        }
    }

    fn peer(&self) -> MadAddress {
        let global = (self.has_grh != 0).then(|| GlobalRoute {
            gid: Gid(self.gid),
            gid_index: self.gid_index,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            flow_label: self.flow_label.get(),
        });
        let vector = AddressVector {
            lid: Lid(self.lid.get()),
            service_level: self.service_level,
            path_bits: self.path_bits,
            rate: 0,
            global: global.map(without_ipv4_junk),
        };
        MadAddress { vector, qpn: Qpn(self.qpn.get()), pkey_index: self.pkey_index }
    }
}

/// Clears the traffic class and flow label of a MAD that came over IPv4. The kernel reads them from
/// the half of the GRH that the device leaves unset (Linux: `ib_init_ah_attr_from_wc`).
fn without_ipv4_junk(route: GlobalRoute) -> GlobalRoute {
    if route.gid.to_ip().is_ipv4() {
        GlobalRoute { traffic_class: 0, flow_label: 0, ..route }
    } else {
        route
    }
}

impl MadPort for UmadPort {
    fn send(&self, mad: &Envelope) -> io::Result<()> {
        // Not `writev`: the kernel would take each of its parts for a whole frame.
        let header = UserHeader::for_send(mad);
        Ok(match mad.bytes[..].try_into() {
            Ok(bytes) => self.write(Frame { header, mad: bytes }.as_mut_bytes()),
            Err(_) => self.write(&mut [header.as_bytes(), &mad.bytes].concat()),
        }?)
    }

    fn receive(&self) -> io::Result<Option<Envelope>> {
        let mut on_stack = [0; size_of::<Frame>()];
        let mut on_heap = Vec::new();
        loop {
            match self.read(if on_heap.is_empty() { &mut on_stack } else { &mut on_heap }) {
                Ok(ReadResult::Mad(mad)) => return Ok(Some(mad)),
                Ok(ReadResult::TimedOut) => {}
                Ok(ReadResult::TooLong(length)) => on_heap.resize(length, 0),
                Err(Errno::AGAIN) => return Ok(None),
                Err(other) => return Err(other.into()),
            }
        }
    }
}

impl AsFd for UmadPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}
