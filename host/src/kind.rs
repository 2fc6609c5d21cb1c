//! The kinds of error, each with its name and `errno`.
//!
//! The crate `ibcm` exports them. The names appear in JSON and cross the broker's socket, so they
//! must not change.

use rustix::io::Errno;

macro_rules! kinds {
    ($($(#[$meta:meta])* $variant:ident = $name:literal, $errno:ident;)+) => {
        /// What kind of thing went wrong, for a program to act on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$meta])* $variant,)+
        }

        impl ErrorKind {
            /// A name that never changes, such as `host_absent`, for logs and JSON.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// The kind with this [`name`](Self::name).
            pub fn named(name: &str) -> Option<Self> {
                [$(Self::$variant,)+].into_iter().find(|kind| kind.name() == name)
            }

            /// The `errno` that stands for it.
            pub fn errno(self) -> i32 {
                match self {
                    $(Self::$variant => Errno::$errno.raw_os_error(),)+
                }
            }
        }
    };
}

kinds! {
    /// There is no such device, or it lacks a module or library, or is of the wrong kind.
    NoDevice = "no_device", NODEV;
    /// A device node may not be opened.
    PermissionDenied = "permission_denied", ACCESS;
    /// The kernel or another process owns the port's CM class, or the soft device's UDP port.
    DeviceBusy = "device_busy", BUSY;
    /// The port's link is not up.
    PortDown = "port_down", NETDOWN;
    /// The subnet has no manager, or its administrator does not answer.
    NoSubnetManager = "no_subnet_manager", TIMEDOUT;
    /// The subnet administrator is out of resources.
    SubnetBusy = "subnet_busy", AGAIN;
    /// Our port is no member of the partition.
    NotInPartition = "not_in_partition", NODEV;
    /// A name has no address, an address no GID, or a GID no port.
    UnknownHost = "unknown_host", HOSTUNREACH;
    /// There is no route or path to the peer.
    NoRoute = "no_route", NETUNREACH;
    /// No RDMA port has our address.
    NoGid = "no_gid", NODEV;
    /// The peer, or the gateway to it, does not answer on the link.
    HostAbsent = "host_absent", TIMEDOUT;
    /// Another ID has that address and port.
    AddressInUse = "address_in_use", ADDRINUSE;
    /// The peer refused; see `Error::rejection`.
    Rejected = "rejected", CONNREFUSED;
    /// The deadline came, or the peer never answered.
    TimedOut = "timed_out", TIMEDOUT;
    /// An argument is wrong or past a limit. Nothing was sent.
    InvalidInput = "invalid_input", INVAL;
    /// The call does not fit the ID's or queue pair's state.
    WrongState = "wrong_state", INVAL;
    /// Memory, locked memory, descriptors, ports or queue entries have run out.
    OutOfResources = "out_of_resources", NOMEM;
    /// The connection has ended.
    Closed = "closed", CONNRESET;
    /// An operation failed, and the connection with it; see `Error::remedy` and `Error::failure`.
    Transfer = "transfer", IO;
    /// The peer does not speak the byte stream's protocol.
    Protocol = "protocol", PROTO;
    /// The stack has been shut down.
    Stopped = "stopped", CONNABORTED;
    /// The device or the fabric cannot do that.
    Unsupported = "unsupported", OPNOTSUPP;
    /// Anything else.
    Other = "other", IO;
    /// The device has gone.
    DeviceRemoved = "device_removed", NODEV;
    /// Our address has been removed, or its bond has failed over.
    AddressChanged = "address_changed", ADDRNOTAVAIL;
    /// An RDMA port has that address, but in another network namespace.
    AddressNotAvailable = "address_not_available", ADDRNOTAVAIL;
    /// A `try_` call would have had to wait.
    WouldBlock = "would_block", AGAIN;
}
