//! What 2% packet loss costs a byte stream between two soft devices.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use ibcm::{Devices, SoftConfig, Stack};
use ibcm_tests::{both, listen, options};

const BYTES: u64 = 100 << 20;
const RUNS: u64 = 5;

fn transfer(loss: f64, seed: u64) -> Duration {
    let [near, far] = [seed, !seed].map(|seed| {
        let device = Devices::Soft(SoftConfig::loopback().loss(loss, seed));
        Stack::builder().devices(device).open().unwrap()
    });
    let listener = listen(&far, &options());
    let start = Instant::now();
    let send = || {
        let stream = near.connect_stream(listener.addresses()[0], &options()).unwrap();
        let mut writer = io::BufWriter::with_capacity(1 << 17, &stream);
        io::copy(&mut io::repeat(7).take(BYTES), &mut writer).unwrap();
        writer.into_inner().unwrap().finish().unwrap();
    };
    let receive = || io::copy(&mut listener.accept_stream().unwrap(), &mut io::sink()).unwrap();
    assert_eq!(both(send, receive).1, BYTES);
    start.elapsed()
}

fn main() {
    println!("100 MiB   no loss   2% loss   ratio");
    for run in 1..=RUNS {
        let [clean, lossy] = [0.0, 0.02].map(|loss| transfer(loss, run).as_secs_f64());
        println!("run {run}   {clean:7.2} s {lossy:7.2} s {:7.1}", lossy / clean);
    }
}
