//! The flags that set a connection's `Options`, shared by the commands that connect or listen.

use std::time::Duration;

use clap::{Args, value_parser};
use ibcm::{Address, Mtu, Options, Pkey};
use ibcm_host::parse_tos;

use crate::values::{mtu, source, time};

#[derive(Args)]
#[command(next_help_heading = "Connection options")]
pub struct ConnectionOptions {
    /// How long to wait for the peer
    #[arg(long, short = 'w', value_name = "TIME", default_value = "15", value_parser = time)]
    pub timeout: Duration,
    /// The local address to connect from: an IP address, or gid:GID
    #[arg(long, value_name = "ADDR", value_parser = source)]
    source: Option<Address>,
    /// On InfiniBand, the partition to connect in, in hex
    #[arg(long, value_name = "P_KEY")]
    pkey: Option<Pkey>,
    /// The IP type of service (DSCP × 4) of the data, in both directions
    #[arg(long, value_name = "BYTE", value_parser = parse_tos)]
    tos: Option<u8>,
    /// The largest MTU to offer or accept: 256, 512, 1024, 2048 or 4096
    #[arg(long, value_name = "BYTES", value_parser = mtu)]
    mtu: Option<Mtu>,
    /// How long to wait for an ACK before resending
    #[arg(long, value_name = "TIME", value_parser = time)]
    ack_timeout: Option<Duration>,
    /// How often to resend after a missing ACK [default: 7]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u8).range(..=7))]
    retry_count: Option<u8>,
    /// How often the peer resends when we have no receive posted; 7 is no limit [default: 7]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u8).range(..=7))]
    rnr_retry_count: Option<u8>,
    /// How many RDMA reads we serve at once
    #[arg(long, value_name = "COUNT")]
    responder_resources: Option<u8>,
    /// How many RDMA reads we have outstanding
    #[arg(long, value_name = "COUNT")]
    initiator_depth: Option<u8>,
    /// How long to wait before resending a lost CM message [default: 4.3; 1 on InfiniBand]
    #[arg(long, value_name = "TIME", value_parser = time)]
    resend_interval: Option<Duration>,
    /// Resend CM messages at that interval only, and not as soon as they look lost
    /// [default: $IBCM_EARLY_RESENDS=0]
    #[arg(long)]
    no_early_resends: bool,
}

impl ConnectionOptions {
    /// Returns `defaults` with the flags applied.
    pub fn over(&self, defaults: Options) -> Options {
        let mut options = defaults.timeout(self.timeout);
        macro_rules! set {
            ($($value:expr => $setter:ident,)+) => {$(
                if let Some(value) = $value {
                    options = options.$setter(value);
                }
            )+};
        }
        set! {
            self.source => source,
            self.pkey => pkey,
            self.tos => type_of_service,
            self.mtu => mtu,
            self.ack_timeout => ack_timeout,
            self.retry_count => retry_count,
            self.rnr_retry_count => rnr_retry_count,
            self.responder_resources => responder_resources,
            self.initiator_depth => initiator_depth,
            self.resend_interval => resend_interval,
            self.no_early_resends.then_some(false) => early_resends,
        }
        options
    }
}
