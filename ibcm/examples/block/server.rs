//! One task for each client, which owns all that the client holds of the device.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ibcm::tokio::{Connection, Listener};
use ibcm::{Access, ErrorKind, Exposed};
use tokio::sync::{Mutex, oneshot};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::Result;
use crate::protocol::{ClientId, GREETING, MAX_VALUE, Reply, Request};
use crate::store::Store;

pub struct Limits {
    pub clients: usize,
    pub bytes: usize,
}

struct Session {
    /// Dropping it ends the task.
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

/// Serves until the stack stops. The listener must be a wildcard, which outlives its devices.
pub async fn serve(listener: Listener, limits: Limits) -> Result<()> {
    let store = Arc::new(Mutex::new(Store::new(limits.bytes)));
    let mut sessions = HashMap::new();
    loop {
        let admitted = match listener.next_request().await {
            Ok(request) => admit(request, &mut sessions, &store, &limits).await,
            Err(error) if error.kind() == ErrorKind::Stopped => return Err(error.into()),
            Err(error) => Err(error),
        };
        if let Err(error) = admitted {
            eprintln!("{error}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

async fn admit(
    request: ibcm::tokio::Request,
    sessions: &mut HashMap<ClientId, Session>,
    store: &Arc<Mutex<Store>>,
    limits: &Limits,
) -> ibcm::Result<()> {
    let Some(&id) = request.private_data().strip_prefix(GREETING).and_then(<[u8]>::first_chunk)
    else {
        return request.reject(b"this is a kv server, version 1").await;
    };
    // A put that is still on the client's old connection must not land after a newer one.
    if let Some(Session { stop, task }) = sessions.remove(&id) {
        drop(stop);
        _ = task.await;
    }
    sessions.retain(|_, session| !session.task.is_finished());
    if sessions.len() >= limits.clients {
        return request.reject(b"too many clients").await;
    }
    let (store, (stop, stopped)) = (store.clone(), oneshot::channel());
    let task = tokio::spawn(async move {
        let client = request.peer_address();
        match run_session(request, &store, stopped).await {
            Ok(()) => eprintln!("released {client}"),
            Err(error) => eprintln!("released {client}: {error}"),
        }
    });
    sessions.insert(id, Session { stop, task });
    Ok(())
}

async fn run_session(
    request: ibcm::tokio::Request,
    store: &Mutex<Store>,
    stopped: oneshot::Receiver<()>,
) -> Result<()> {
    // Registering memory is slow, and so is dropping it.
    let domain = request.domain().clone();
    let outbox = spawn_blocking(move || domain.expose(MAX_VALUE, Access::REMOTE_READ)).await??;
    let outcome = tokio::select! {
        outcome = async { answer(&request.accept().await?, store, &outbox).await } => outcome,
        _ = stopped => Ok(()),
    };
    spawn_blocking(move || drop(outbox)).await?;
    outcome
}

/// The client reads a copy in its own outbox, which only its next request can change.
async fn answer(connection: &Connection, store: &Mutex<Store>, outbox: &Exposed) -> Result<()> {
    while let Some(message) = connection.recv().await? {
        let reply = match Request::decode(&message) {
            Ok(Request::Get { key }) => match store.lock().await.get(key) {
                Some(value) => {
                    outbox.write_at(0, value)?;
                    Reply::Found(outbox.remote().slice(0, value.len() as u64)?)
                }
                None => Reply::Missing,
            },
            Ok(Request::Put { key, value }) => {
                store.lock().await.put(key, value).map_or_else(Reply::Refused, |()| Reply::Stored)
            }
            Err(reason) => Reply::Refused(reason),
        };
        connection.send(&reply.encode()).await?;
    }
    Ok(())
}
