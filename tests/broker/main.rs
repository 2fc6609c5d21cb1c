//! Several clients of one broker on a soft device, some of them ill-behaved.

mod bad_input;
mod claims;
mod leases;
mod load;
mod raw;
mod sharing;

use ibcm::cm::Sharing;
use ibcm::{Address, Builder, PortSpace, Stack};
use ibcm_broker::{Host, PrivateBroker};
use ibcm_cm_core::id::Binding;
use ibcm_host::Settings;

fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.devices = "soft".parse().unwrap();
    settings
}

fn broker() -> PrivateBroker {
    PrivateBroker::start(settings()).unwrap()
}

fn builder(broker: &PrivateBroker) -> Builder {
    Stack::builder().socket(&broker.socket).shared_devices(broker.shared_devices.clone())
}

fn client(broker: &PrivateBroker) -> Stack {
    builder(broker).open().unwrap()
}

/// A client's `Host`, with no thread that reads from the broker.
fn host(broker: &PrivateBroker) -> Host {
    Host::open(settings(), &broker.socket, Some(broker.shared_devices.clone())).unwrap()
}

fn any(port: u16) -> Address {
    std::net::SocketAddr::from(([0; 4], port)).into()
}

fn bind(host: &Host, port: u16) -> Binding {
    host.bind(any(port), PortSpace::Tcp, Sharing::default()).unwrap()
}

/// The value of a metric's line that starts with `name`.
fn metric(broker: &PrivateBroker, name: &str) -> u64 {
    let text = broker.metrics.text();
    let line = text.lines().find(|line| line.starts_with(name));
    line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}
