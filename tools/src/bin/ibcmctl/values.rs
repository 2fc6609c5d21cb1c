//! Parsers for the values of flags, so that every command accepts the same forms.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ibcm::{Address, IbAddress, Mtu, PortSpace, Target};

/// Parses a number of seconds, or a time with its unit.
pub fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or("give a time, such as 2, 0.5, 1s or 500ms")
}

/// Parses a number of bytes. As in perftest and dd, K is 1,024.
pub fn bytes(text: &str) -> Option<u32> {
    let text = text.trim().to_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    digits.parse::<u32>().ok()?.checked_mul(1 << shift)
}

pub fn size(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let advice = || {
            format!("give {} to {} bytes, written as 64, 1K or 1KiB", range.start(), range.end())
        };
        bytes(text).filter(|size| range.contains(size)).ok_or_else(advice)
    }
}

/// Parses an address to listen on. A bare port means every IP address.
pub fn listen_address(text: &str) -> ibcm::Result<Target> {
    text.trim().parse().map_or(text.into(), |port: u16| format!("[::]:{port}")).parse()
}

/// A parser for `HOST[:PORT]`, with `port` as the default.
pub fn host_with_default(port: u16) -> impl Fn(&str) -> ibcm::Result<Target> + Clone {
    move |text| {
        let host = text.trim().trim_start_matches('[').trim_end_matches(']');
        let address = host.strip_prefix("gid:").unwrap_or(host).split('%').next().unwrap_or(host);
        let is_bare =
            !host.contains([':', ']']) || address.parse::<IpAddr>().is_ok() && !host.contains(']');
        if is_bare { format!("[{host}]:{port}").parse() } else { text.parse() }
    }
}

pub fn source(text: &str) -> Result<Address, &'static str> {
    let address = match text.strip_prefix("gid:") {
        Some(gid) => gid.parse().map(|gid| IbAddress::new(gid, 0).into()),
        None => text.parse().map(|ip: IpAddr| (ip, 0).into()),
    };
    address.map_err(|_| "give an IP address, or gid:GID")
}

pub fn port_space() -> impl TypedValueParser<Value = PortSpace> {
    PossibleValuesParser::new(["udp", "ipoib", "ib"]).map(|name| match name.as_str() {
        "udp" => PortSpace::Udp,
        "ipoib" => PortSpace::IpOverIb,
        _ => PortSpace::InfiniBand,
    })
}

pub fn mtu(text: &str) -> Result<Mtu, &'static str> {
    let exactly = |bytes| Mtu::at_most(bytes).filter(|mtu| mtu.bytes() == Some(bytes));
    bytes(text).and_then(|bytes| exactly(bytes as usize)).ok_or("give 256, 512, 1024, 2048 or 4096")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_are_read_as_people_type_them() {
        for (text, millis) in [
            ("2", 2000),
            ("0.5", 500),
            ("1s", 1000),
            ("1.5s", 1500),
            ("500ms", 500),
            ("2m", 120_000),
        ] {
            assert_eq!(time(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        assert!(["", "-1", "1x", "inf", "ms"].into_iter().all(|text| time(text).is_err()));
        for text in ["4096", "4K", "4k", "4KiB", "4 kB"] {
            assert_eq!((bytes(text), mtu(text)), (Some(4096), Ok(Mtu::Bytes4096)), "{text}");
        }
        assert!(["", "K", "4G", "1.5K", "4X", "-1"].into_iter().all(|text| bytes(text).is_none()));
    }

    #[test]
    fn a_host_without_a_port_gets_the_default() {
        for (text, meant) in [
            ("node7", "node7:7174"),
            ("192.0.2.1", "192.0.2.1:7174"),
            ("192.0.2.1:7", "192.0.2.1:7"),
            ("2001:db8::1:7", "[2001:db8::1:7]:7174"),
            ("[fe80::1%lo]", "[fe80::1%lo]:7174"),
            ("[fe80::1%lo]:7", "[fe80::1%lo]:7"),
            ("gid:fe80::1", "[gid:fe80::1]:7174"),
        ] {
            assert_eq!(host_with_default(7174)(text).unwrap(), meant.parse().unwrap(), "{text}");
        }
        assert!(
            ["", "node7:", "node7:x"]
                .into_iter()
                .all(|text| host_with_default(7174)(text).is_err())
        );
    }
}
