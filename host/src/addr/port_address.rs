//! The IP address of an InfiniBand port that has no IPoIB interface.
//!
//! Users give it with `--address`. The host then answers ARP or neighbour discovery for it, and
//! resolves the other addresses of its subnet in the same way.

use std::net::IpAddr;
use std::str::FromStr;

use ibcm_mad::Pkey;

/// An address with its subnet and partition, written `IP/PREFIX` or `IP/PREFIX%P_KEY`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortAddress {
    /// The address.
    pub ip: IpAddr,
    /// How many of its leading bits are the subnet's.
    pub prefix_length: u8,
    /// The partition. With `None`, it is the port's usual one.
    pub pkey: Option<Pkey>,
}

/// Text that is no [`PortAddress`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not IP/PREFIX, such as 10.0.0.2/24, or 10.0.0.2/24%0x8001 with a P_Key")]
pub struct PortAddressError(String);

/// An address as a number, and how many bits it has.
fn bits(ip: IpAddr) -> (u128, u8) {
    match ip {
        IpAddr::V4(ip) => (ip.to_bits().into(), 32),
        IpAddr::V6(ip) => (ip.to_bits(), 128),
    }
}

impl PortAddress {
    /// Whether `other` is in its subnet.
    pub fn contains(&self, other: IpAddr) -> bool {
        let ((ours, width), (theirs, their_width)) = (bits(self.ip), bits(other));
        let host_bits = width.saturating_sub(self.prefix_length).into();
        width == their_width && (ours ^ theirs).checked_shr(host_bits).unwrap_or(0) == 0
    }

    fn parse(text: &str) -> Option<Self> {
        let (text, pkey) = match text.split_once('%') {
            Some((text, pkey)) => (text, Some(pkey.parse().ok()?)),
            None => (text, None),
        };
        let (ip, prefix_length) = text.split_once('/')?;
        let (ip, prefix_length): (IpAddr, u8) = (ip.parse().ok()?, prefix_length.parse().ok()?);
        let is_one_host = !ip.is_unspecified() && !ip.is_multicast() && ip == ip.to_canonical();
        (is_one_host && prefix_length <= bits(ip).1).then_some(Self { ip, prefix_length, pkey })
    }
}

impl From<IpAddr> for PortAddress {
    /// Gives the address a prefix of full length, so that it is alone in its subnet.
    fn from(ip: IpAddr) -> Self {
        Self { ip, prefix_length: bits(ip).1, pkey: None }
    }
}

impl FromStr for PortAddress {
    type Err = PortAddressError;

    fn from_str(text: &str) -> Result<Self, PortAddressError> {
        Self::parse(text.trim()).ok_or_else(|| PortAddressError(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_holds_the_addresses_with_its_prefix() {
        for (own, other, inside) in [
            ("10.0.0.2/24", "10.0.0.255", true),
            ("10.0.0.2/24", "10.0.1.2", false),
            ("10.0.0.2/0", "::1", false),
            (" 2001:DB8::2/64%8001 ", "2001:db8::3", true),
            ("2001:db8::2/0", "fe80::1", true),
            ("2001:db8::2/128", "2001:db8::3", false),
        ] {
            assert_eq!(
                own.parse::<PortAddress>().unwrap().contains(other.parse().unwrap()),
                inside,
                "{own}"
            );
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "10.0.0.2",
            "10.0.0.2/33",
            "0.0.0.0/8",
            "ff02::1/64",
            "10.0.0.2/24%0x8000",
            "h2/24",
        ] {
            assert!(text.parse::<PortAddress>().is_err(), "{text}");
        }
    }
}
