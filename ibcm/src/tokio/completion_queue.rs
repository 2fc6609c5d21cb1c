//! One completion queue for many connections. It has no driver task: the program's task polls it.
//! For a slow call, such as growing, the queue moves to a worker and comes back.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;

use super::notifications::Notifications;
use super::pool::{self, DropOnWorker};
use crate::datapath::{self, ConnectionEnd, Device, QueuePair, SharedReceiveQueue};
use crate::{Completion, Domain, QueueSizes, Result};

type Queue<T> = DropOnWorker<Box<datapath::CompletionQueue<T>>>;

/// A [completion queue](datapath::CompletionQueue) that one task polls, for any number of queue
/// pairs with tags of type `T`. It grows as they are added.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> ibcm::Result<()> {
/// # let stack = ibcm::Stack::on("soft")?;
/// # let domain = stack.domain(stack.addresses()[0])?;
/// # let listener = ibcm::tokio::Listener::bind(&stack, "0.0.0.0:0").await?;
/// # let address = listener.addresses().await?[0];
/// # let client = std::thread::spawn(move || stack.connect(address)?.send(b"hello"));
/// use ibcm::tokio::{CompletionQueue, Event, register_pool};
///
/// let mut queue = CompletionQueue::new(domain.device(), 1024).await?;
/// let (mut receives, template) = queue.shared_receive_queue(&domain, 256).await?;
/// let buffers = register_pool(&domain, 256, 4096).await?;
/// while let Ok(buffer) = buffers.take() {
///     receives.post_recv(buffer, ())?;
/// }
///
/// let request = listener.next_request().await?;
/// let queue_pair = queue.add(template.create(&Default::default()).await?).await?;
/// let connection = request.adopt(queue_pair.control()).await?.accept().await?;
/// loop {
///     match queue.next().await? {
///         Event::Completed(done) => println!("{} bytes from {}", done.length, done.qpn),
///         Event::Ended(end) => break println!("{} has ended: {:?}", end.qpn, end.cause),
///     }
/// }
/// # client.join().unwrap()
/// # }
/// ```
///
/// # Errors
///
/// The calls that make or grow a queue fail with [`InvalidInput`](crate::ErrorKind::InvalidInput)
/// if a size is past the device's limit, and with
/// [`OutOfResources`](crate::ErrorKind::OutOfResources) if the device has no room.
#[doc(alias = "ibv_cq")]
pub struct CompletionQueue<T: Send + 'static> {
    notifications: Notifications,
    place: Place<T>,
}

enum Place<T: Send + 'static> {
    Here(Queue<T>),
    /// A worker has it for a slow call.
    Away(oneshot::Receiver<Queue<T>>),
}

/// What a [`CompletionQueue`] has to tell.
#[derive(Debug)]
pub enum Event<T> {
    /// A request or a loan has ended.
    Completed(Completion<T>),
    /// A connection that had adopted one of the queue's queue pairs has ended, or the attempt to
    /// make it has failed. Flushed requests may still follow.
    Ended(ConnectionEnd),
}

/// Makes queue pairs for one [`CompletionQueue`], in any task. That is slow, and so does not need
/// the queue, which can be polled meanwhile.
#[derive(Clone)]
pub struct QpTemplate(std::sync::Arc<DropOnWorker<ibcm_datapath::QpTemplate>>);

/// A queue pair that is of no use until its [`CompletionQueue`] has [added](CompletionQueue::add)
/// it.
pub struct NewQueuePair<T: Send + 'static> {
    unlinked: DropOnWorker<ibcm_datapath::UnlinkedQp<T>>,
    entries: u32,
}

impl QpTemplate {
    fn new(template: ibcm_datapath::QpTemplate) -> Self {
        Self(DropOnWorker::new(template).into())
    }

    /// Has a worker make an RC queue pair in RESET, and the windows for its loans.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the device does not allow
    /// `sizes`, and with [`OutOfResources`](crate::ErrorKind::OutOfResources) if it cannot make the
    /// queue pair.
    #[doc(alias = "ibv_create_qp")]
    pub async fn create<T: Send + 'static>(&self, sizes: &QueueSizes) -> Result<NewQueuePair<T>> {
        let (template, sizes) = (self.0.clone(), self.0.granted(sizes));
        let unlinked = pool::run(move || Ok(template.create(&sizes)?)).await?;
        Ok(NewQueuePair { unlinked, entries: sizes.completions() })
    }
}

fn take_event<T>(queue: &mut datapath::CompletionQueue<T>) -> Option<Event<T>> {
    queue.poll().next().map(Event::Completed).or_else(|| queue.take_end().map(Event::Ended))
}

/// Grows by doubling, so that few additions have to wait, but leaves the device room for
/// keepalives.
fn make_room<T>(queue: &mut datapath::CompletionQueue<T>, needed: u32) -> Result<()> {
    let (entries, limit) = (queue.entries(), queue.device().limits().completions);
    match needed.saturating_sub(queue.free_entries()) {
        0 => Ok(()),
        missing => {
            let doubled = entries.saturating_mul(2).min(limit - limit / 16);
            Ok(queue.grow(doubled.max(entries.saturating_add(missing)))?)
        }
    }
}

impl<T: Send + 'static> CompletionQueue<T> {
    /// Makes a queue with room for queues whose depths add up to `entries`.
    #[doc(alias = "ibv_create_cq")]
    pub async fn new(device: &Device, entries: u32) -> Result<Self> {
        let owner = device.clone();
        let made =
            pool::run(move || Ok(datapath::CompletionQueue::with_lazy_eventfd(&owner, entries)?));
        let mut queue = made.await?.map(Box::new);
        queue.drop_on_worker();
        let notifications = Notifications::new(queue.bell())?;
        Ok(Self { notifications, place: Place::Here(queue) })
    }

    /// Gives the template for queue pairs in `domain` that have receives of their own.
    pub fn template(&self, domain: &Domain) -> QpTemplate {
        QpTemplate::new(ibcm_datapath::QpTemplate::new(domain, self.notifications.bell()))
    }

    /// Makes a queue for `depth` receives, and the template for queue pairs that take theirs from
    /// it.
    #[doc(alias("ibv_create_srq", "rdma_create_srq"))]
    pub async fn shared_receive_queue(
        &mut self,
        domain: &Domain,
        depth: u32,
    ) -> Result<(DropOnWorker<SharedReceiveQueue<T>>, QpTemplate)> {
        let domain = domain.clone();
        let made = self.on_worker(move |queue| {
            make_room(queue, depth)?;
            Ok(SharedReceiveQueue::new(&domain, queue, depth)?)
        });
        let receives = made.await?;
        let template = QpTemplate::new(ibcm_datapath::QpTemplate::sharing(&receives));
        Ok((receives, template))
    }

    /// Takes on a queue pair that one of its templates has made. It waits only if it has to grow.
    pub async fn add(&mut self, new: NewQueuePair<T>) -> Result<DropOnWorker<QueuePair<T>>> {
        let NewQueuePair { unlinked, entries } = new;
        if let Place::Here(queue) = &mut self.place
            && queue.free_entries() >= entries
        {
            return Ok(DropOnWorker::new(unlinked.into_inner().link(queue)?));
        }
        self.on_worker(move |queue| {
            make_room(queue, entries)?;
            Ok(unlinked.into_inner().link(queue)?)
        })
        .await
    }

    /// Grows the queue to at least `entries`, and keeps every completion.
    #[doc(alias = "ibv_resize_cq")]
    pub async fn grow(&mut self, entries: u32) -> Result<()> {
        self.on_worker(move |queue| Ok(queue.grow(entries)?)).await.map(DropOnWorker::into_inner)
    }

    /// Waits for the next completion or end. Dropping the future loses nothing.
    ///
    /// It fails with [`DeviceRemoved`](crate::ErrorKind::DeviceRemoved) if the device has gone, and
    /// with [`Stopped`](crate::ErrorKind::Stopped) if the runtime has. A request that has failed is
    /// no error of this call: its completion has the status.
    #[doc(alias = "ibv_get_cq_event")]
    pub async fn next(&mut self) -> Result<Event<T>> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// [`next`](Self::next), for a future of your own.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Event<T>>> {
        let queue = ready!(self.place.poll(context))?;
        self.notifications.poll(context, queue, take_event)
    }

    /// Takes the next completion or end, if one is ready.
    #[doc(alias = "ibv_poll_cq")]
    #[inline]
    pub fn try_next(&mut self) -> Option<Event<T>> {
        if let Place::Away(returning) = &mut self.place {
            self.place = Place::Here(returning.try_recv().ok()?);
        }
        let Place::Here(queue) = &mut self.place else { return None };
        take_event(queue)
    }

    async fn on_worker<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut datapath::CompletionQueue<T>) -> Result<R> + Send + 'static,
    ) -> Result<DropOnWorker<R>> {
        poll_fn(|context| self.place.poll(context).map_ok(drop)).await?;
        let (back, returning) = oneshot::channel();
        let Place::Here(mut queue) = std::mem::replace(&mut self.place, Place::Away(returning))
        else {
            unreachable!("it has just come back")
        };
        let outcome = pool::run(move || {
            let outcome = call(&mut queue);
            drop(back.send(queue));
            outcome
        });
        let outcome = outcome.await;
        poll_fn(|context| self.place.poll(context).map_ok(drop)).await.and(outcome)
    }
}

impl<T: Send + 'static> Place<T> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<&mut Queue<T>>> {
        if let Self::Away(returning) = self
            && !returning.is_terminated()
            && let Ok(queue) = ready!(Pin::new(returning).poll(context))
        {
            *self = Self::Here(queue);
        }
        Poll::Ready(match self {
            Self::Here(queue) => Ok(queue),
            Self::Away(_) => Err(pool::panicked()),
        })
    }
}

impl<T: Send + 'static> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.notifications.bell()).finish()
    }
}

impl fmt::Debug for QpTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("QpTemplate")
    }
}

impl<T: Send + 'static> fmt::Debug for NewQueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NewQueuePair({} entries)", self.entries)
    }
}
