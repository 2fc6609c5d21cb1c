//! Parses device names, as `--device` and `IBCM_DEVICE` take them. `ports` opens what they select.

use std::str::FromStr;

use ibcm_softroce::Config;

use crate::Error;

/// Which ports to use.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Devices {
    /// Every usable hardware port.
    #[default]
    All,
    /// One device: `mlx5_0` for all of its ports, `mlx5_0:1` for one.
    Hardware {
        /// The kernel's name for it.
        name: String,
        /// The port, from 1.
        port: Option<u8>,
    },
    /// A soft device: `soft:IP`, or `soft` for a free loopback address.
    Soft(Config),
    /// A node of a simulated InfiniBand subnet: `ibsim:NODE`, at the sockets that `IBSIM_SOCKNAME`
    /// names. `ibsim:NODE,NODE` makes several nodes the ports of one host.
    Ibsim(String),
}

impl Devices {
    /// Whether it names this port of a hardware device.
    pub fn has(&self, device: &str, number: u8) -> bool {
        match self {
            Self::All => true,
            Self::Hardware { name, port } => {
                name == device && port.is_none_or(|port| port == number)
            }
            Self::Soft(_) | Self::Ibsim(_) => false,
        }
    }
}

impl FromStr for Devices {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = || Error::BadName(text.to_owned());
        let hardware = |name: &str, port| {
            let plausible =
                !name.is_empty() && !name.contains(|c: char| c == '/' || c.is_whitespace());
            plausible.then(|| Self::Hardware { name: name.to_owned(), port }).ok_or_else(bad)
        };
        match text.trim().split_once(':') {
            None if text.trim() == "soft" => Ok(Self::Soft(Config::loopback())),
            None => hardware(text.trim(), None),
            Some(("soft", address)) => soft(address).map(Self::Soft).ok_or_else(bad),
            Some(("ibsim", "")) => Err(bad()),
            Some(("ibsim", node)) => Ok(Self::Ibsim(node.to_owned())),
            Some((name, port)) => hardware(name, Some(port.parse().map_err(|_| bad())?)),
        }
    }
}

/// Reads `IP`, `[IP]` or `IP%INTERFACE`.
fn soft(address: &str) -> Option<Config> {
    let address =
        address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
    Some(match address.split_once('%') {
        Some((ip, interface)) => Config::new(ip.parse().ok()?).interface(interface),
        None => Config::new(address.parse().ok()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_people_type_them() {
        let soft = |ip: &str| Config::new(ip.parse().unwrap());
        let rxe = |port| Devices::Hardware { name: "rxe0".into(), port };
        for (text, expected) in [
            ("rxe0", rxe(None)),
            (" rxe0:2\r\n", rxe(Some(2))),
            ("ibsim:h2", Devices::Ibsim("h2".into())),
            ("soft", Devices::Soft(Config::loopback())),
            ("soft:192.0.2.1", Devices::Soft(soft("192.0.2.1"))),
            ("soft:2001:db8::1", Devices::Soft(soft("2001:db8::1"))),
            ("soft:[2001:db8::1]", Devices::Soft(soft("2001:db8::1"))),
            ("soft:fe80::1%eth0", Devices::Soft(soft("fe80::1").interface("eth0"))),
        ] {
            assert_eq!(text.parse::<Devices>().unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", ":1", "rxe0:", "rxe0:256", "soft:", "soft:node7", "../rxe0", "a b"] {
            assert!(matches!(text.parse::<Devices>(), Err(Error::BadName(_))), "{text}");
        }
    }
}
