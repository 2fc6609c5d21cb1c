//! A hosts file in the format of ibacm's `ibacm_hosts.data`: a name or IP address, then a GID.
//!
//! On InfiniBand, `resolvers` looks a peer up here before it asks the network. Lines for our own
//! GIDs also give our ports their addresses.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ibcm_mad::Gid;

/// Room for a million hosts.
const MAX_FILE_SIZE: u64 = 64 << 20;
const MAX_NAME_LENGTH: usize = 253;

/// The GIDs of hosts. Where a name or address is listed twice, the first line counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts {
    /// The names are in lower case.
    by_name: HashMap<String, Gid>,
    by_address: HashMap<IpAddr, Gid>,
    addresses: HashMap<Gid, Vec<IpAddr>>,
}

/// Why a hosts file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HostsError {
    /// It cannot be read, or is too large.
    #[error("cannot read the hosts file {0:?}: {1}")]
    Unreadable(PathBuf, io::Error),
    /// A line, counted from 1, is wrong in this way.
    #[error("the hosts file {0:?} is wrong in line {1}: {2}; write `NAME-OR-IP GID`")]
    Line(PathBuf, usize, String),
}

impl Hosts {
    /// Reads a file of at most 64 MiB.
    pub fn read(path: &Path) -> Result<Self, HostsError> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes));
        let fits = |length| {
            if length as u64 <= MAX_FILE_SIZE {
                Ok(())
            } else {
                Err(io::Error::other("it is larger than 64 MiB"))
            }
        };
        read.and_then(fits).map_err(|cause| HostsError::Unreadable(path.to_owned(), cause))?;
        Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)
            .map_err(|(line, fault)| HostsError::Line(path.to_owned(), line, fault))
    }

    /// Parses a file's text. An error has the number of the line and what is wrong with it.
    pub fn parse(text: &str) -> Result<Self, (usize, String)> {
        let mut hosts = Self::default();
        let text = text.replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            // Files that were joined have a byte-order mark in the middle.
            let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or_default();
            let mut words = line.split_whitespace();
            let (host, gid) = (words.next(), words.next());
            match (host, gid, words.find(|word| !is_a_number(word))) {
                (None, ..) => Ok(()),
                (Some(only), None, _) => Err(format!("{} stands alone", quoted(only))),
                (Some(host), Some(gid), None) => hosts.add(host, gid),
                (.., Some(extra)) => Err(format!("{} follows the GID", quoted(extra))),
            }
            .map_err(|fault| (number, fault))?;
        }
        Ok(hosts)
    }

    fn add(&mut self, host: &str, gid: &str) -> Result<(), String> {
        let is_a_port = |gid: &Gid| !gid.is_zero() && gid.0[0] != 0xff;
        let gid = gid
            .parse()
            .ok()
            .filter(is_a_port)
            .ok_or_else(|| format!("{} is not a port's GID", quoted(gid)))?;
        if let Ok(ip) = host.parse().map(|ip: IpAddr| ip.to_canonical()) {
            if let Entry::Vacant(entry) = self.by_address.entry(ip) {
                entry.insert(gid);
                self.addresses.entry(gid).or_default().push(ip);
            }
        } else if is_a_name(host) {
            self.by_name.entry(host.to_lowercase()).or_insert(gid);
        } else {
            return Err(format!("{} is neither a name nor an IP address", quoted(host)));
        }
        Ok(())
    }

    /// The GID of an IP address.
    pub fn gid_of(&self, ip: IpAddr) -> Option<Gid> {
        self.by_address.get(&ip).copied()
    }

    /// The GID of a name, in any case.
    pub fn gid_of_name(&self, name: &str) -> Option<Gid> {
        self.by_name.get(&name.to_lowercase()).copied()
    }

    /// The IP addresses of a GID, in the file's order.
    pub fn addresses_of(&self, gid: Gid) -> impl Iterator<Item = IpAddr> {
        self.addresses.get(&gid).into_iter().flatten().copied()
    }
}

/// ibacm's files may have a QPN and flags after the GID, for IPoIB's link address.
fn is_a_number(word: &str) -> bool {
    u64::from_str_radix(word.to_lowercase().trim_start_matches("0x"), 16).is_ok()
}

/// Whether a word is a host name. It must have a letter, so that a mistyped address is not one.
fn is_a_name(text: &str) -> bool {
    text.len() <= MAX_NAME_LENGTH
        && text.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        && text.chars().any(char::is_alphabetic)
}

fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(60).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "h3 fe80::3\n10.0.0.3 fe80::3\n2001:db8::3 fe80::3\n";

    #[test]
    fn names_and_addresses_lead_to_the_gid_and_back() {
        let (hosts, gid) = (
            Hosts::parse(&format!("{CLEAN}10.0.0.3 fe80::4")).unwrap(),
            "fe80::3".parse().unwrap(),
        );
        let addresses: Vec<_> = hosts.addresses_of(gid).collect();
        assert_eq!(addresses, ["10.0.0.3", "2001:db8::3"].map(|ip| ip.parse::<IpAddr>().unwrap()));
        assert_eq!([hosts.gid_of_name("H3"), hosts.gid_of(addresses[0])], [Some(gid); 2]);
        assert_eq!(hosts.gid_of_name("h4"), None);
    }

    #[test]
    fn a_file_as_people_type_it_reads_like_a_clean_one() {
        for typed in [
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', "\r"),
            format!("\u{feff}{CLEAN}"),
            format!("\u{feff}# hosts\n{CLEAN}"),
            CLEAN.replace(' ', "\t \u{a0}"),
            CLEAN.to_uppercase(),
            CLEAN.replace('\n', " 0x48 0\n"),
            CLEAN.replace('\n', " \n\n  "),
            CLEAN.replace('\n', "# rack 7\n"),
            CLEAN.replace("fe80::3", "fe80:0000:0000:0000:0000:0000:0000:0003"),
            CLEAN.trim_end().to_owned(),
        ] {
            assert_eq!(Hosts::parse(&typed), Hosts::parse(CLEAN), "{typed:?}");
        }
    }

    #[test]
    fn a_wrong_line_is_named_by_its_number_and_escaped() {
        for wrong in [
            "h4",
            "h4 10.0.0.4",
            "h4 ::",
            "h4 ff12::1",
            "10.0.0.400 fe80::4",
            "h4 fe80::4 x",
            "\x1b[2J fe80::4",
        ] {
            let (line, fault) = Hosts::parse(&format!("# hosts\r\n{CLEAN}{wrong}")).unwrap_err();
            assert!(line == 5 && !fault.contains('\x1b'), "{wrong:?}: {line}, {fault}");
        }
    }

    #[test]
    fn a_file_that_windows_saved_in_utf_16_is_read() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let bytes: Vec<u8> =
            format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Hosts::read(file.path()).unwrap(), Hosts::parse(CLEAN).unwrap());
    }

    #[test]
    fn a_file_with_no_end_is_refused() {
        assert!(Hosts::read(Path::new("/dev/zero")).unwrap_err().to_string().contains("64 MiB"));
    }
}
