//! A handshake in rdma_cm's steps, both ends on one event channel: `cargo run --example events`.

use std::time::Duration;

use ibcm::cm::{EventKind, Id, Parameters};
use ibcm::datapath::{CompletionQueue, QueuePair};
use ibcm::{QueueSizes, Result, Stack};

const TIMEOUT: Duration = Duration::from_secs(2);

fn main() -> Result<()> {
    let stack = Stack::on("soft")?;
    let channel = stack.event_channel();
    let address = (stack.addresses()[0], 7471);
    let (listener, client) = (channel.create_id()?, channel.create_id()?);
    listener.bind(address)?;
    listener.listen(8)?;
    client.resolve_address(address, TIMEOUT)?;

    let (mut server, mut queues) = (None, Vec::new());
    loop {
        let event = channel.next_event()?;
        let at_client = event.id == client.key();
        let side = if at_client { "client" } else { "server" };
        match event.kind {
            EventKind::AddressResolved => client.resolve_route(TIMEOUT)?,
            EventKind::RouteResolved => {
                queues.push(attach_queues(&client)?);
                client.connect(&Parameters::default())?;
            }
            EventKind::ConnectRequest(id, terms) => {
                println!("{side}: request from QP {}", terms.qpn);
                queues.push(attach_queues(&id)?);
                server.insert(id).accept(&Parameters::default())?;
            }
            EventKind::Established(_) => {
                println!("{side}: established");
                if !at_client {
                    client.disconnect()?;
                }
            }
            // Dropping the server's ID confirms the disconnect.
            EventKind::Disconnected if !at_client => drop(server.take()),
            other => {
                println!("{side}: {other:?}");
                return Ok(());
            }
        }
    }
}

fn attach_queues(id: &Id) -> Result<(QueuePair<()>, CompletionQueue<()>)> {
    let (domain, sizes) = (id.domain()?, QueueSizes::default());
    let mut completions = CompletionQueue::new(domain.device(), sizes.completions())?;
    let queue_pair = QueuePair::new(&domain, &mut completions, &sizes)?;
    id.attach(queue_pair.control())?;
    Ok((queue_pair, completions))
}

#[test]
fn runs() {
    main().unwrap();
}
