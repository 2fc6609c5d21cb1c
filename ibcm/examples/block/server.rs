//! One task takes requests for connections, and serves every client of every device.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use ibcm::Remedy;
use ibcm::tokio::{Event, Listener, Request};

use crate::Result;
use crate::device::{Device, Tag};
use crate::protocol::{ClientId, GREETING};

#[derive(Clone, Copy)]
pub struct Limits {
    pub clients: usize,
    pub blocks: u64,
    /// How many blocks can be on their way at once, on each device.
    pub transfers: usize,
}

/// The stored blocks. They are in ordinary memory, so that they outlive any device.
pub type Store = HashMap<u64, Box<[u8]>>;

/// Serves until the stack stops. The listener must be a wildcard, which outlives its devices, and
/// have [`ibcm::Options::shared_domain`].
pub async fn serve(listener: Listener, limits: Limits) -> Result<()> {
    let (mut devices, mut store) = (Vec::new(), Store::new());
    let mut next_request = pin!(listener.next_request());
    loop {
        tokio::select! {
            request = &mut next_request => {
                next_request.set(listener.next_request());
                match async { admit(request?, &mut devices, limits).await }.await {
                    Err(error) if error.remedy() == Remedy::Stop => return Err(error.into()),
                    Err(error) => eprintln!("{error}"),
                    Ok(()) => {}
                }
            }
            (index, event) = next_event(&mut devices) => {
                if let Err(error) = event.and_then(|event| devices[index].serve(event, &mut store)) {
                    eprintln!("{error}");
                    devices.remove(index);
                } else {
                    // A busy device must not keep the others waiting.
                    devices.rotate_left(index + 1);
                }
            }
        }
        // A device that is being removed waits until we have let go of it.
        devices.retain(|device| device.clients() > 0);
    }
}

async fn next_event(devices: &mut [Device]) -> (usize, ibcm::Result<Event<Tag>>) {
    poll_fn(|context| {
        for (index, device) in devices.iter_mut().enumerate() {
            if let Poll::Ready(event) = device.completions.poll_next(context) {
                return Poll::Ready((index, event));
            }
        }
        Poll::Pending
    })
    .await
}

async fn admit(request: Request, devices: &mut Vec<Device>, limits: Limits) -> ibcm::Result<()> {
    let id = request.private_data().strip_prefix(GREETING).and_then(<[u8]>::first_chunk);
    let Some(&id): Option<&ClientId> = id else {
        return request.reject(b"this is a block server, version 1").await;
    };
    // A put that is still on the client's old connection must not land after a newer one.
    devices.iter_mut().for_each(|device| device.release_earlier(&id));
    if devices.iter().map(Device::clients).sum::<usize>() >= limits.clients {
        return request.reject(b"too many clients").await;
    }
    let known = devices.iter().position(|device| device.domain() == request.domain());
    let index = known.unwrap_or(devices.len());
    if known.is_none() {
        devices.push(Device::new(request.domain(), limits).await?);
    }
    devices[index].accept(request, id).await
}
