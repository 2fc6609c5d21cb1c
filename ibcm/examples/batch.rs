//! Many RDMA writes and one send behind one doorbell: `cargo run --example batch`.

use std::thread;
use std::time::Duration;

use ibcm::{Access, Listener, Options, QueueSizes, Remote, Result, Stack};

const BLOCK: usize = 4096;
const BLOCKS: usize = 8;

#[derive(Debug)]
enum Tag {
    Block(usize),
    Done,
}

fn main() -> Result<()> {
    let listener = Stack::on("soft")?.listen("0.0.0.0:7471")?;
    let addresses = listener.addresses();
    let server = thread::spawn(move || serve(&listener));

    let route = Stack::on("soft")?.route(&addresses[..], &Options::new())?;
    let pool = route.domain().pool(BLOCKS, BLOCK)?;
    let mut client = route.prepare(&QueueSizes::default())?.connect()?;
    let number =
        |at: usize| u64::from_be_bytes(std::array::from_fn(|i| client.private_data()[at + i]));
    let target = Remote::new(number(0), number(8) as u32, (BLOCKS * BLOCK) as u64);

    // Each buffer moves into the queue, and comes back with its completion.
    let mut batch = client.batch();
    for block in 0..BLOCKS {
        let mut buffer = pool.take()?;
        buffer.fill(block as u8);
        let place = target.slice((block * BLOCK) as u64, BLOCK as u64)?;
        batch.write(buffer, place, Tag::Block(block))?.unsignalled();
    }
    batch.send((), Tag::Done)?;
    batch.submit()?;
    loop {
        let done = client.next_completion(Duration::from_secs(15))?;
        done.status?;
        match done.tag {
            Tag::Block(block) => println!("block {block} is written"),
            Tag::Done => return server.join().expect("the server does not panic"),
        }
    }
}

/// Tells the client where to write, in the private data of the acceptance.
fn serve(listener: &Listener) -> Result<()> {
    let request = listener.next_request()?;
    let memory = request.domain().expose(BLOCKS * BLOCK, Access::REMOTE_WRITE)?;
    let place = [memory.remote().address(), memory.remote().key().into()].map(u64::to_be_bytes);
    let server = request.options(&Options::new().private_data(place.as_flattened()))?.accept()?;
    server.recv()?;
    let mut last = [0];
    memory.read_at(memory.len() - 1, &mut last)?;
    println!("the server's last byte is {}", last[0]);
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
