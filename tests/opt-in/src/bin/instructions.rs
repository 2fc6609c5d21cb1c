//! The loops whose instructions tests/bench/instructions.py counts, on its idle device.
//!
//! `instructions fixed|owned|ibverbs 1|16 ROUNDS`
//!
//! Each round stamps a batch of buffers, posts each as a signalled send, polls them, and checks
//! every status. It prints how many completed.

use ibcm_datapath::{
    Buffer, CompletionQueue, Device, FixedQueuePair, QpControl, QueuePair, QueueSizes,
};
use ibcm_mad::{QpAttributes, QpState};
use ibverbs::{ibv_qp_type, ibv_wc};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const DEVICE: &str = "idle0";
const DEPTH: usize = 64;
const SIZE: usize = 64;

fn main() -> Result<()> {
    const USAGE: &str = "usage: instructions fixed|owned|ibverbs 1|16 ROUNDS";
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [way, batch, rounds] = &words[..] else { return Err(USAGE.into()) };
    let run = match (way.as_str(), batch.as_str()) {
        ("fixed", "1") => fixed::<1>,
        ("fixed", "16") => fixed::<16>,
        ("owned", "1") => owned::<1>,
        ("owned", "16") => owned::<16>,
        ("ibverbs", "1") => theirs::<1>,
        ("ibverbs", "16") => theirs::<16>,
        _ => return Err(USAGE.into()),
    };
    println!("{}", run(rounds.parse()?)?);
    Ok(())
}

fn make_ready(control: QpControl) -> Result<()> {
    Ok(control.modify(&QpAttributes::for_state(QpState::ReadyToSend))?)
}

fn fixed<const BATCH: usize>(rounds: usize) -> Result<usize> {
    let domain = Device::open_verbs(DEVICE)?.create_domain()?;
    let mut pair = FixedQueuePair::new(&domain, DEPTH as u32, 0, SIZE)?;
    make_ready(pair.control())?;
    let mut finished = 0;
    for round in 0..rounds {
        for _ in 0..BATCH {
            let mut draft = pair.draft()?;
            draft[0] = round as u8;
            draft.send(SIZE)?;
        }
        pair.submit()?;
        finished += pair.poll()?;
    }
    Ok(finished)
}

fn owned<const BATCH: usize>(rounds: usize) -> Result<usize> {
    let device = Device::open_verbs(DEVICE)?;
    let (domain, sizes) = (device.create_domain()?, QueueSizes::default().sends(DEPTH as u32));
    let mut completions = CompletionQueue::new(&device, sizes.completions())?;
    let mut pair = QueuePair::new(&domain, &mut completions, &sizes)?;
    make_ready(pair.control())?;
    let pool = domain.pool(DEPTH, SIZE)?;
    let mut free: Vec<Buffer> = std::iter::from_fn(|| pool.take().ok()).collect();
    let mut finished = 0;
    for round in 0..rounds {
        let mut batch = pair.batch();
        for _ in 0..BATCH {
            let mut buffer = free.pop().ok_or("no buffer")?;
            buffer[0] = round as u8;
            batch.send(buffer, ())?;
        }
        batch.submit()?;
        for mut done in completions.poll().take(BATCH) {
            done.status?;
            free.push(done.take_buffer().ok_or("no buffer")?);
            finished += 1;
        }
    }
    Ok(finished)
}

/// That crate rings the doorbell for each request, so only its polls are batched.
fn theirs<const BATCH: usize>(rounds: usize) -> Result<usize> {
    let devices = ibverbs::devices()?;
    let is_idle = |name: &std::ffi::CStr| name.to_bytes() == DEVICE.as_bytes();
    let device = devices.iter().find(|device| device.name().is_some_and(is_idle));
    let context = device.ok_or("no idle device")?.open()?;
    let (domain, completions) = (context.alloc_pd()?, context.create_cq(DEPTH as i32, 0)?);
    let prepared = domain.create_qp(&completions, &completions, ibv_qp_type::IBV_QPT_RC).build()?;
    let itself = prepared.endpoint();
    let mut pair = prepared.handshake(itself)?;
    let mut buffers = domain.allocate::<u8>(DEPTH * SIZE)?;
    let (mut done, mut posted, mut finished) = ([ibv_wc::default(); 16], 0, 0);
    for round in 0..rounds {
        for _ in 0..BATCH {
            if posted - finished == DEPTH {
                return Err("no buffer".into());
            }
            let start = posted % DEPTH * SIZE;
            buffers[start] = round as u8;
            // SAFETY: these bytes are not touched again until they have completed.
            unsafe { pair.post_send(&mut buffers, start..start + SIZE, posted as u64) }?;
            posted += 1;
        }
        let done = completions.poll(&mut done)?;
        if !done.iter().all(ibv_wc::is_valid) {
            return Err("a send failed".into());
        }
        finished += done.len();
    }
    Ok(finished)
}
