//! [IDs and event channels](crate::cm) whose slow calls and drops stay off the runtime.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> ibcm::Result<()> {
//! # let stack = ibcm::Stack::on("soft")?;
//! use ibcm::cm::EventKind;
//! use ibcm::tokio::cm::{EventChannel, Id};
//!
//! let channel = EventChannel::new(&stack);
//! let listener = channel.create_id()?;
//! listener.bind((stack.addresses()[0], 7471)).await?;
//! listener.listen(0).await?;
//! # let address = listener.local_address().unwrap();
//! # let client = std::thread::spawn(move || stack.connect(address));
//! if let EventKind::ConnectRequest(id, _) = channel.next_event().await?.kind {
//!     Id::from(id).reject(b"not today").await?;
//! }
//! # assert!(client.join().unwrap().is_err());
//! # Ok(())
//! # }
//! ```

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::pool::{self, DropOnWorker, Slot, finish};
use crate::cm::{self, Event, IdKind, Parameters};
use crate::datapath::QpControl;
use crate::{Address, Domain, Result, Stack};

/// Where the events of any number of IDs wait, in order, for any number of tasks.
///
/// Its calls fail with [`Stopped`](crate::ErrorKind::Stopped) after a shutdown.
#[doc(alias = "rdma_event_channel")]
pub struct EventChannel {
    next: Slot<Option<Event>>,
    inner: DropOnWorker<cm::EventChannel>,
}

impl EventChannel {
    /// Makes a channel for IDs of your own.
    pub fn new(stack: &Stack) -> Self {
        Self { next: Slot::default(), inner: DropOnWorker::new(stack.event_channel()) }
    }

    /// Makes an ID whose events come here.
    pub fn create_id(&self) -> Result<Id> {
        self.create_id_of(IdKind::default())
    }

    /// Makes an ID in another port space, or for another kind of queue pair.
    pub fn create_id_of(&self, kind: IdKind) -> Result<Id> {
        self.inner.create_id_of(kind).map(Id::from)
    }

    /// Waits for the next event. If it is a peer's acceptance, a worker has moved the attached
    /// queue pair to RTS and confirmed. Dropping the future loses nothing.
    #[doc(alias = "rdma_get_cm_event")]
    pub async fn next_event(&self) -> Result<Event> {
        let mut slot = self.next.lock().await;
        loop {
            if let Some(event) =
                finish(&mut slot).await.transpose()?.and_then(DropOnWorker::into_inner)
            {
                return Ok(event);
            }
            let queue = self.inner.queue();
            poll_fn(|context| queue.stack.runtime().poll_readable(queue.key, context.waker()))
                .await;
            let channel = self.inner.clone();
            *slot = Some(pool::run(move || channel.try_next_event()));
        }
    }
}

/// An [ID](cm::Id), to which it dereferences for what is quick: its key, state, addresses and
/// options.
///
/// Each of its own methods has a worker make the call of that name. Once polled, the call goes on
/// without its future. Clones share the ID.
#[doc(alias = "rdma_cm_id")]
#[derive(Clone, Debug)]
pub struct Id(Arc<DropOnWorker<cm::Id>>);

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty $(=> $owned:ident)?),*) -> $result:ty;)+) => {$(
        #[doc = concat!("Works and fails as [`cm::Id::", stringify!($name), "`] does.")]
        pub async fn $name(&self $(, $argument: $type)*) -> Result<$result> {
            $($(let $argument = $argument.$owned();)?)*
            self.run(move |id| id.$name($(forward!(@pass $argument $($owned)?)),*)).await
        }
    )+};
    (@pass $argument:ident to_owned) => { &$argument };
    (@pass $argument:ident $($owned:ident)?) => { $argument };
}

impl Id {
    /// Has a worker make any other call on the ID, and gives that call's result.
    pub async fn run<R: Send + 'static>(
        &self,
        call: impl FnOnce(&cm::Id) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let id = self.0.clone();
        pool::run(move || call(&id)).await.map(DropOnWorker::into_inner)
    }

    forward! {
        bind(address: impl Into<Address> => into) -> ();
        listen(backlog: usize) -> ();
        resolve_address(peer: impl Into<Address> => into, timeout: Duration) -> ();
        resolve_route(timeout: Duration) -> ();
        domain() -> Domain;
        attach(queue_pair: QpControl) -> ();
        connect(parameters: &Parameters => to_owned) -> ();
        accept(parameters: &Parameters => to_owned) -> ();
        reject(private_data: &[u8] => to_owned) -> ();
        establish() -> ();
        disconnect() -> ();
        join(group: impl Into<Address> => into, timeout: Duration) -> ();
        leave(group: impl Into<Address> => into) -> ();
    }
}

impl From<cm::Id> for Id {
    /// Takes the ID of a connection request.
    fn from(id: cm::Id) -> Self {
        Self(Arc::new(DropOnWorker::new(id)))
    }
}

impl Deref for Id {
    type Target = cm::Id;

    fn deref(&self) -> &cm::Id {
        &self.0
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (*self.inner).fmt(f)
    }
}
