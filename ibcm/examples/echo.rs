//! An echo server and its client, by copy: `cargo run --example echo`.

use std::thread;

use ibcm::{Listener, Result, Stack};

fn main() -> Result<()> {
    // `Stack::open()` would use the hardware.
    let listener = Stack::on("soft")?.listen("0.0.0.0:7471")?;
    let addresses = listener.addresses();
    let server = thread::spawn(move || echo(&listener));

    let client = Stack::on("soft")?.connect(&addresses[..])?;
    for word in ["one", "two", "three"] {
        client.send(word.as_bytes())?;
        println!("{}", client.recv()?.unwrap_or_default().escape_ascii());
    }
    client.close()?;
    server.join().expect("the server does not panic")
}

fn echo(listener: &Listener) -> Result<()> {
    let connection = listener.accept()?;
    while let Some(message) = connection.recv()? {
        connection.send(&message)?;
    }
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
