//! The process's one soft device, which both the verbs and the CM's stack use. `IBCM_DEVICE`
//! configures it. It is opened at first use, and never closed.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use ibcm::Devices;
use ibcm_softroce::{Config, OpenError, SoftDevice};
use ibcm_sys::{Generation, Mutex, PerProcess};

use crate::error::{Error, Result};

/// The device's name in verbs. It cannot be `soft:ADDRESS`, because programs take a colon as the
/// start of a port number.
pub const NAME: &str = "soft0";
/// How long a child of `fork` waits for the address to become free. A daemon's parent holds it
/// until it exits.
const PARENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The device, once it is open. A child of `fork` opens its own.
#[derive(Default)]
struct Opening {
    device: OnceLock<Arc<SoftDevice>>,
    one_at_a_time: Mutex<()>,
}

fn opening() -> &'static Opening {
    static OPENING: PerProcess<Opening> = PerProcess::new();
    OPENING.get_or_init(Opening::default)
}

/// The soft device that `IBCM_DEVICE` names, if it names one.
pub fn config() -> Option<Config> {
    match env::var("IBCM_DEVICE").ok()?.parse() {
        Ok(Devices::Soft(config)) => Some(config),
        _ => None,
    }
}

pub fn if_open() -> Option<&'static Arc<SoftDevice>> {
    opening().device.get()
}

/// Returns the device, and opens it on the first call. After a failure, the next call tries again.
pub fn open() -> Result<&'static Arc<SoftDevice>> {
    let Opening { device, one_at_a_time } = opening();
    let _opening = one_at_a_time.lock();
    if let Some(device) = device.get() {
        return Ok(device);
    }
    let config =
        config().ok_or_else(|| Error::new(libc::ENODEV, "IBCM_DEVICE names no soft device"))?;
    let start = Instant::now();
    loop {
        match SoftDevice::open(config.clone()) {
            Ok(opened) => return Ok(device.get_or_init(|| opened)),
            Err(OpenError::PortInUse(_))
                if Generation::current().is_forked() && start.elapsed() < PARENT_TIMEOUT =>
            {
                thread::sleep(Duration::from_millis(5));
            }
            Err(cause) => return Err(ibcm::Error::from(ibcm::PortError::from(cause)).into()),
        }
    }
}
