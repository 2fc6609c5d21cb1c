//! InfiniBand management datagrams (MADs) as typed values, and the ports that carry them.
//!
//! Parsing never panics, whatever the bytes.

#[doc(inline)]
pub use ibcm_mad::{
    Access, AddressVector, AlternatePath, CommId, Gid, GlobalRoute, Guid, Lid, Migration, Mtu,
    ParseError, Path, Pkey, PkeyError, Psn, QpAttributes, QpState, Qpn, RnrTimer, ServiceId,
    Timeout,
};

/// The messages of the connection manager (CM).
pub mod cm {
    #[doc(inline)]
    pub use ibcm_mad::cm::{
        AdditionalInfo, AlternatePathResponse, AlternatePathStatus, Answered,
        BESIDE_KERNEL_VERSION, CLASS, CLASS_VERSION, CmMad, DisconnectRequest, Ece, IpHeader,
        IpHeaderError, LoadAlternatePath, METHOD_SEND, Message, Mra, PortSpace, PrivateDataTooLong,
        Reject, RejectReason, Reply, Request, RequestedPath, Rtu, SidrReply, SidrRequest,
        SidrStatus, Transport, private_data,
    };
}

/// Ports, where MADs enter and leave, and the wrappers that stack on any of them.
pub mod port {
    #[doc(inline)]
    pub use ibcm_mad::port::{
        BesideKernelPort, Direction, Envelope, Faults, FaultyPort, GidEntry, GidKind, HardwarePort,
        IbsimError, IbsimPort, LinkLayer, MAD_SIZE, MadAddress, MadPort, PortState, PortStatus,
        PortTables, TappedPort, UmadError, UmadPort,
    };
}

/// The messages of the subnet administrator (SA).
pub mod sa {
    #[doc(inline)]
    pub use ibcm_mad::sa::{
        CLASS, CLASS_VERSION, ClassPortInfo, InformInfo, JoinState, MemberMask, MemberRecord,
        Method, NodeRecord, Notice, PathMask, PathRecord, Records, Redirection, SaMad, Selector,
        Status, Trap, gigabits,
    };
}
