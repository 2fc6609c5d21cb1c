//! The command line, and the variables that stand in for it.

use std::env;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{ArgAction, Parser};
use ibcm_addr::{Hosts, PortAddress};
use ibcm_host::{Capture, Devices, Settings};

use crate::{Result, group};

/// Share this host's RDMA ports among processes that use ibcm.
///
/// It runs in the foreground and logs on standard error. SIGTERM and SIGINT stop it. The exit
/// status is then 0, and otherwise 1 on failure and 2 on wrong usage.
#[derive(Parser)]
#[command(name = "ibcmd", version)]
pub struct Cli {
    /// The hardware to serve: mlx5_0, or mlx5_0:1 for one port
    /// [default: $IBCM_DEVICE, or else every usable port]
    #[arg(long, short, value_name = "NAME", value_parser = hardware)]
    device: Option<Devices>,
    /// Where clients connect [default: $IBCM_SOCKET, or else /run/ibcm/ibcmd.sock]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The group whose members may connect [default: the broker's own]
    #[arg(long, value_name = "NAME|GID", value_parser = group::find)]
    pub group: Option<u32>,
    /// Run beside the kernel's CM, where only hosts that do the same can be peers
    /// [default: $IBCM_BESIDE_KERNEL=1]
    #[arg(long)]
    beside_kernel: bool,
    /// A file of lines `NAME-OR-IP GID`, for InfiniBand [default: $IBCM_HOSTS]
    #[arg(long, value_name = "FILE")]
    hosts: Option<PathBuf>,
    /// An address for an InfiniBand port with no IPoIB interface; repeat it for more
    /// [default: $IBCM_ADDRESS]
    #[arg(long = "address", value_name = "IP/PREFIX", value_delimiter = ',')]
    addresses: Vec<PortAddress>,
    /// Connect by RoCE v1 where a port has both versions and no gateway is in the way
    #[arg(long)]
    roce_v1: bool,
    /// Write every MAD of every client to this pcap file [default: $IBCM_CAPTURE]
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Serve Prometheus metrics over HTTP at this address, such as 127.0.0.1:9471
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
    /// Log more
    #[arg(long, short, action = ArgAction::Count)]
    pub verbose: u8,
}

fn hardware(name: &str) -> std::result::Result<Devices, String> {
    match name.parse() {
        Ok(devices @ Devices::Hardware { .. }) => Ok(devices),
        Ok(_) => Err("ibcmd serves only hardware: a soft or ibsim device belongs to one process, \
                      so give its name to that process"
            .into()),
        Err(fault) => Err(fault.to_string()),
    }
}

pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Takes the words that the library takes.
fn switch(name: &str) -> Result<bool> {
    match variable(name).unwrap_or("0".into()).to_string_lossy().trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        other => Err(format!("{name} is {other:?}; set it to 1 or 0").into()),
    }
}

impl Cli {
    /// Reads the hosts file and creates the capture.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.prefer_roce_v1 = self.roce_v1;
        settings.devices = match (&self.device, variable("IBCM_DEVICE")) {
            (Some(devices), _) => devices.clone(),
            (None, Some(name)) => hardware(&name.to_string_lossy())
                .map_err(|fault| format!("IBCM_DEVICE: {fault}"))?,
            (None, None) => Devices::All,
        };
        settings.beside_kernel = self.beside_kernel || switch("IBCM_BESIDE_KERNEL")?;
        settings.addresses = match variable("IBCM_ADDRESS") {
            Some(list) if self.addresses.is_empty() => (list.to_string_lossy().split(','))
                .map(|text| text.parse().map_err(|fault| format!("IBCM_ADDRESS: {fault}").into()))
                .collect::<Result<_>>()?,
            _ => self.addresses.clone(),
        };
        if let Some(file) = self.hosts.clone().or(variable("IBCM_HOSTS").map(PathBuf::from)) {
            settings.hosts = Hosts::read(&file)?;
        }
        if let Some(file) = self.capture.clone().or(variable("IBCM_CAPTURE").map(PathBuf::from)) {
            let failed = |fault| format!("cannot write the capture {file:?}: {fault}");
            settings.capture = Some(Capture::open(&file).map_err(failed)?);
        }
        Ok(settings)
    }
}
