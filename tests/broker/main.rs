//! Several clients of one broker on a soft device, some of them ill-behaved.

mod bad_input;
mod load;
mod raw;
mod sharing;

use ibcm::{Builder, Stack};
use ibcm_broker::PrivateBroker;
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
    Stack::builder().socket(&broker.socket).lender(broker.lender.clone())
}

fn client(broker: &PrivateBroker) -> Stack {
    builder(broker).open().unwrap()
}

/// The value of a metric's line that starts with `name`.
fn metric(broker: &PrivateBroker, name: &str) -> u64 {
    let text = broker.metrics.text();
    let line = text.lines().find(|line| line.starts_with(name));
    line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}
