//! Names and addresses, as users write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// Something that names one or more addresses with a port: `"node7:7471"`, `"192.0.2.11:7471"`,
/// `"[fe80::1%eth0]:7471"`, a [`SocketAddr`], or a pair of host and port.
///
/// A host name is looked up by the system's resolver, which keeps to its own timeouts.
pub trait ToAddresses {
    /// The addresses, in the order in which to try them.
    fn to_addresses(&self) -> Result<Vec<SocketAddr>>;
}

macro_rules! numeric {
    ($($type:ty),+) => {$(
        impl ToAddresses for $type {
            fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
                Ok(vec![(*self).into()])
            }
        }
    )+};
}

numeric!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl ToAddresses for (String, u16) {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        (self.0.as_str(), self.1).to_addresses()
    }
}

impl ToAddresses for (&str, u16) {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        let unknown = |cause| {
            Error::new(
                ErrorKind::UnknownHost,
                format!("cannot find the host {:?}: {cause}", self.0),
            )
        };
        Ok(self.to_socket_addrs().map_err(unknown)?.collect())
    }
}

/// A host and port whose spelling has been checked, but which has not been looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    host: String,
    port: u16,
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || {
            Error::new(ErrorKind::InvalidInput, format!("{text:?} is not HOST:PORT or [IPV6]:PORT"))
        };
        let (host, port) = text.trim().rsplit_once(':').ok_or_else(malformed)?;
        let host = match host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']'),
            None => Some(host).filter(|host| !host.contains(':')),
        };
        let host = host.filter(|host| !host.is_empty()).ok_or_else(malformed)?;
        Ok(Self { host: host.to_owned(), port: port.parse().map_err(|_| malformed())? })
    }
}

impl ToAddresses for Target {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        (self.host.as_str(), self.port).to_addresses()
    }
}

impl ToAddresses for str {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        self.parse::<Target>()?.to_addresses()
    }
}

impl ToAddresses for [SocketAddr] {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        Ok(self.to_vec())
    }
}

impl ToAddresses for String {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        self.as_str().to_addresses()
    }
}

impl<T: ToAddresses + ?Sized> ToAddresses for &T {
    fn to_addresses(&self) -> Result<Vec<SocketAddr>> {
        (**self).to_addresses()
    }
}

/// `::ffff:a.b.c.d` and `a.b.c.d` are one GID, so they must be one address.
pub(crate) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// The first success among a name's addresses, or else the failure that says the most.
pub(crate) fn try_each<T>(
    name: impl ToAddresses,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut failure = Error::new(ErrorKind::UnknownHost, "the name has no address");
    for address in name.to_addresses()? {
        match attempt(address) {
            Ok(success) => return Ok(success),
            // Such as an IPv6 address on an IPv4 port, which should not hide a real answer.
            Err(error) if error.is_about_reach() && !failure.is_about_reach() => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_people_type_them() {
        let first = |text: &str| text.to_addresses().unwrap()[0].to_string();
        assert_eq!(first(" 192.0.2.11:7471\n"), "192.0.2.11:7471");
        assert_eq!(first("[2001:DB8::11]:7471"), "[2001:db8::11]:7471");
        assert_eq!(first("[fe80::1%lo]:7"), "[fe80::1%1]:7");
    }

    #[test]
    fn a_missing_or_ambiguous_port_is_refused() {
        for text in [
            "",
            "192.0.2.1",
            "192.0.2.1:",
            ":7",
            "192.0.2.1:65536",
            "2001:db8::1:7",
            "[::1:7",
            "[]:7",
        ] {
            assert_eq!(text.to_addresses().unwrap_err().kind(), ErrorKind::InvalidInput, "{text}");
        }
    }
}
