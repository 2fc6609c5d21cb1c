//! Names and addresses, as users write them. Every call that connects, listens or binds parses its
//! argument here, and tries each resulting address in turn by `try_each`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;

use ibcm_mad::{Pkey, ServiceId};

use crate::{Address, Error, ErrorKind, IbAddress, Result, Service, Stack};

/// Something that names one or more addresses with a port: `"node7:7471"`, `"192.0.2.11:7471"`,
/// `"[fe80::1%eth0]:7471"`, `"[gid:fe80::2:c900:0:31]:7471"`, an [`Address`] or a [`SocketAddr`],
/// or a pair of host and port.
///
/// A name is looked up in the stack's hosts file, and then by the system's resolver, which keeps
/// to its own timeouts.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// use ibcm::ToAddresses;
///
/// let stack = ibcm::Stack::on("soft")?;
/// assert_eq!("192.0.2.11:7471".to_addresses(&stack)?[0].port(), 7471);
/// assert!("192.0.2.11".to_addresses(&stack).is_err());
/// # Ok(())
/// # }
/// ```
#[doc(alias("rdma_getaddrinfo", "rdma_resolve_addrinfo", "rdma_addrinfo"))]
pub trait ToAddresses {
    /// The addresses, in the order in which to try them.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the text has none of the forms above, and
    /// [`ErrorKind::UnknownHost`] if the name cannot be found.
    fn to_addresses(&self, stack: &Stack) -> Result<Vec<Address>>;

    /// The host and port that it has to look up, if any. An async call then does that on another
    /// thread, and otherwise calls [`to_addresses`](Self::to_addresses) on its own.
    fn name_to_look_up(&self) -> Option<(String, u16)> {
        None
    }
}

/// A host and port whose spelling has been checked, but which has not been looked up.
///
/// Parsing one fails with [`ErrorKind::InvalidInput`] unless the text has a form that
/// [`ToAddresses`] takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target(Spelling);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Spelling {
    Host(String, u16),
    Gid(IbAddress),
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let forms = "HOST:PORT, [IPV6]:PORT or [gid:GID]:PORT";
        let malformed = || Error::new(ErrorKind::InvalidInput, format!("{text:?} is not {forms}"));
        spelling(text.trim()).map(Self).ok_or_else(malformed)
    }
}

fn spelling(text: &str) -> Option<Spelling> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?,
        None => Some(host).filter(|host| !host.contains(':'))?,
    };
    let Some(gid) = host.strip_prefix("gid:") else {
        return Some(Spelling::Host(
            Some(host).filter(|host| !host.is_empty())?.to_owned(),
            port.parse().ok()?,
        ));
    };
    let (gid, pkey) = match gid.split_once('%') {
        Some((gid, pkey)) => (gid, pkey.parse().ok()?),
        None => (gid, Pkey::DEFAULT),
    };
    let service = match port.strip_prefix("0x") {
        Some(digits) => Service::Id(ServiceId(u64::from_str_radix(digits, 16).ok()?)),
        None => Service::Port(port.parse().ok()?),
    };
    Some(Spelling::Gid(IbAddress { gid: gid.parse().ok()?, pkey, service }))
}

macro_rules! forms {
    ($(
        $type:ty => |$it:pat_param, $stack:pat_param| $addresses:expr
        $(; |$named:pat_param| $name:expr)?,
    )+) => {$(
        impl ToAddresses for $type {
            fn to_addresses(&self, $stack: &Stack) -> Result<Vec<Address>> {
                let $it = self;
                $addresses
            }

            $(fn name_to_look_up(&self) -> Option<(String, u16)> {
                let $named = self;
                $name
            })?
        }
    )+};
}

fn one(address: impl Into<SocketAddr>) -> Result<Vec<Address>> {
    Ok(vec![address.into().into()])
}

forms! {
    Address => |&address, _| Ok(vec![address]),
    [Address] => |all, _| Ok(all.to_vec()),
    IbAddress => |&address, _| Ok(vec![address.into()]),
    SocketAddr => |&address, _| one(address),
    SocketAddrV4 => |&address, _| one(address),
    SocketAddrV6 => |&address, _| one(address),
    (IpAddr, u16) => |&parts, _| one(parts),
    (Ipv4Addr, u16) => |&parts, _| one(parts),
    (Ipv6Addr, u16) => |&parts, _| one(parts),
    (&str, u16) => |&(host, port), stack| look_up(stack, host, port);
        |&(host, port)| Some((host.to_owned(), port)),
    (String, u16) => |(host, port), stack| look_up(stack, host, *port);
        |name| Some(name.clone()),
    str => |text, stack| text.parse::<Target>()?.to_addresses(stack);
        |text| text.parse::<Target>().ok()?.name_to_look_up(),
    String => |text, stack| text.as_str().to_addresses(stack);
        |text| text.as_str().name_to_look_up(),
    Target => |Target(spelling), stack| match spelling {
        Spelling::Host(host, port) => look_up(stack, host, *port),
        Spelling::Gid(address) => address.to_addresses(stack),
    }; |Target(spelling)| match spelling {
        Spelling::Host(host, port) => Some((host.clone(), *port)),
        Spelling::Gid(_) => None,
    },
}

impl<T: ToAddresses + ?Sized> ToAddresses for &T {
    fn to_addresses(&self, stack: &Stack) -> Result<Vec<Address>> {
        (**self).to_addresses(stack)
    }

    fn name_to_look_up(&self) -> Option<(String, u16)> {
        (**self).name_to_look_up()
    }
}

/// Looks a name up. A name in the hosts file stands for the IP addresses of its GID, or for the GID
/// itself if that has none.
fn look_up(stack: &Stack, host: &str, port: u16) -> Result<Vec<Address>> {
    if let Some((gid, addresses)) = stack.runtime().host.look_up(host) {
        let by_ip: Vec<_> = addresses.into_iter().map(|ip| (ip, port).into()).collect();
        return Ok(if by_ip.is_empty() { vec![IbAddress::new(gid, port).into()] } else { by_ip });
    }
    let unknown = |cause| {
        Error::new(ErrorKind::UnknownHost, format!("cannot find the host {host:?}: {cause}"))
    };
    Ok((host, port).to_socket_addrs().map_err(unknown)?.map(Address::from).collect())
}

/// The first success among a name's addresses, or else the failure that says the most.
#[inline]
pub(crate) fn try_each<T>(
    stack: &Stack,
    name: impl ToAddresses,
    mut attempt: impl FnMut(Address) -> Result<T>,
) -> Result<T> {
    let mut failures = Failures::default();
    for address in name.to_addresses(stack)? {
        match attempt(address) {
            Err(error) => failures.add(error),
            success => return success,
        }
    }
    Err(failures.into_error())
}

/// How a name's addresses have failed so far.
#[derive(Default)]
pub(crate) struct Failures(Option<Error>);

impl Failures {
    pub fn add(&mut self, error: Error) {
        // We keep the first error that is not about finding a route. Otherwise, say, an IPv6
        // address on an IPv4 port would hide the peer's refusal.
        if self.0.as_ref().is_none_or(Error::is_about_reach) {
            self.0 = Some(error);
        }
    }

    pub fn into_error(self) -> Error {
        self.0.unwrap_or_else(|| Error::new(ErrorKind::UnknownHost, "the name has no address"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_people_type_them() {
        let stack = Stack::on("soft").unwrap();
        let first = |text: &str| text.to_addresses(&stack).unwrap()[0].to_string();
        assert_eq!(first(" 192.0.2.11:7471\n"), "192.0.2.11:7471");
        assert_eq!(first("[::ffff:192.0.2.11]:7471"), "192.0.2.11:7471");
        assert_eq!(first("[2001:DB8::11]:7471"), "[2001:db8::11]:7471");
        assert_eq!(first("[fe80::1%lo]:7"), "[fe80::1%1]:7");
        assert_eq!(first("[gid:FE80:0:0:0:2:C900:0:31]:7"), "[gid:fe80::2:c900:0:31]:7");
        assert_eq!(first("[gid:::%0x8001]:0x1f"), "[gid:::%0x8001]:0x000000000000001f");
    }

    #[test]
    fn a_missing_or_ambiguous_part_is_refused() {
        let ip = [
            "",
            "192.0.2.1",
            "192.0.2.1:",
            ":7",
            "192.0.2.1:65536",
            "2001:db8::1:7",
            "[::1:7",
            "[]:7",
        ];
        for text in
            ip.into_iter().chain(["[gid:]:7", "[gid:h3]:7", "[gid:::1%0]:7", "[gid:::1]:0x"])
        {
            assert_eq!(
                text.parse::<Target>().unwrap_err().kind(),
                ErrorKind::InvalidInput,
                "{text}"
            );
        }
    }
}
