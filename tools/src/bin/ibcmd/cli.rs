//! ibcmd's command line, and the broker's `Settings` that follow from it. An `IBCM_*` variable
//! counts when its flag is not given.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{ArgAction, Parser};
use ibcm_host::Variables::Environment;
use ibcm_host::addr::PortAddress;
use ibcm_host::{ClassChoice, Devices, Settings, parse_tos};

use crate::{group, modules};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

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
    /// Use only ibcm's own version of the CM class, so that Linux's CM is never a peer
    /// [default: $IBCM_BESIDE_KERNEL=1]
    #[arg(long)]
    beside_kernel: bool,
    /// Take each port's CM class, or leave the port out; never run beside ib_cm
    /// [default: $IBCM_OWN_CLASS=1]
    #[arg(long, conflicts_with = "beside_kernel")]
    own_class: bool,
    /// A file of lines `NAME-OR-IP GID`, for InfiniBand [default: $IBCM_HOSTS]
    #[arg(long, value_name = "FILE")]
    hosts: Option<PathBuf>,
    /// An address for an InfiniBand port with no IPoIB interface; repeat it for more
    /// [default: $IBCM_ADDRESS]
    #[arg(long = "address", value_name = "IP/PREFIX", value_delimiter = ',')]
    addresses: Vec<PortAddress>,
    /// Connect by RoCE v1 where a port has both versions and no gateway is in the way
    /// [default: $IBCM_ROCE_V1=1]
    #[arg(long)]
    roce_v1: bool,
    /// On RoCE, the type of service (DSCP × 4) of clients that set none
    /// [default: $IBCM_TOS, or else the kernel's default_roce_tos]
    #[arg(long, value_name = "TOS", value_parser = parse_tos)]
    tos: Option<u8>,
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
        Err(error) => Err(error.to_string()),
    }
}

impl Cli {
    /// Builds the broker's settings. This reads the hosts file and creates the capture file.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        let [roce_v1, beside, own] =
            [self.roce_v1, self.beside_kernel, self.own_class].map(|it| it.then_some(true));
        settings.prefer_roce_v1 = Environment.roce_v1(roce_v1)?;
        settings.devices =
            Environment.parsed(self.device.clone(), "IBCM_DEVICE", hardware)?.unwrap_or_default();
        settings.class = match Environment.class(beside, own)? {
            ClassChoice::IfFree if settings.devices == Devices::All => {
                ClassChoice::UnlessWanted(modules::would_load_ib_cm)
            }
            choice => choice,
        };
        settings.addresses = Environment.addresses(&self.addresses)?;
        settings.default_tos = Environment.tos(self.tos)?;
        settings.hosts = Environment.hosts(self.hosts.as_deref())?;
        settings.capture = Environment.capture(self.capture.as_deref())?;
        Ok(settings)
    }
}
