//! Numbers and bytes as every command prints them.

use std::time::Duration;

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
