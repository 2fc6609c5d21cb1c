//! A connection's own queue pair and completion queue. Every connection but an adopted one gets its
//! queues here, either new or from the runtime's pool of queue pairs.

use std::any::TypeId;
use std::sync::{Arc, Weak};

use ibcm_datapath::{Bell, CompletionQueue, Deposit, InUse, PooledQp, QueuePair};

use super::handshake::{DomainChoice, Handshake};
use crate::runtime::{ConnState, Lease, Monitor, QpSettings};
use crate::{Pool, QueueSizes, Result};

/// A connection's own queue pair and completion queue, for requests with tags of type `T`.
/// Posting and polling allocate nothing, and take no lock.
///
/// A buffer moves into the queue when it is posted, and comes back in its completion.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// # let stack = ibcm::Stack::on("soft")?;
/// # let listener = stack.listen("0.0.0.0:0")?;
/// # let address = listener.addresses()[0];
/// # let server = std::thread::spawn(move || -> ibcm::Result<_> {
/// #     let connection = listener.accept()?;
/// #     connection.send(&connection.recv()?.unwrap())?;
/// #     Ok(connection)
/// # });
/// let route = stack.route(address, &ibcm::Options::new())?; // an echo server
/// let pool = route.domain().pool(2, 4096)?;
/// let mut pending = route.prepare(&ibcm::QueueSizes::default())?;
/// pending.post_recv(pool.take()?, "answer")?;
/// let mut client = pending.connect()?;
///
/// let mut question = pool.take()?;
/// question.fill_from(b"hello")?;
/// let mut batch = client.batch();
/// batch.send(question, "question")?;
/// batch.submit()?;
///
/// for _ in 0..2 {
///     let mut done = client.next_completion(std::time::Duration::from_secs(60))?;
///     done.status?;
///     if done.tag == "answer" {
///         assert_eq!(&done.take_buffer().unwrap()[..], b"hello");
///     }
/// }
/// # server.join().unwrap()?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Queues<T> {
    // Boxed, as they are large and a connection is moved often.
    pub(crate) queue_pair: Box<QueuePair<T>>,
    pub(crate) completions: Box<CompletionQueue<T>>,
    pub(crate) bell: Bell,
}

/// All of a connection that can be made before its peer is known.
type Prepared<T> = (Queues<T>, Arc<ConnState>, Deposit);

impl<T: Send + 'static> Queues<T> {
    /// `may_share` is as for [`Handshake::choose_domain`].
    #[inline(never)]
    pub(crate) fn new(
        handshake: &mut Handshake,
        sizes: &QueueSizes,
        may_share: bool,
    ) -> Result<Self> {
        let (choice, taken) =
            (handshake.choose_domain(may_share)?, handshake.pooled.get_mut().take());
        let Handshake { id, options, shared_domain, path, .. } = &*handshake;
        let (runtime, init) = (id.runtime(), handshake.init_attributes());
        let with_probes = options.keepalive.is_some();
        let (queues, state, lease) = if options.pool == 0 {
            let domain = match choice {
                DomainChoice::Shared => shared_domain.clone(),
                DomainChoice::Own(own) => own,
                DomainChoice::New => shared_domain.device().create_domain()?,
            };
            let new = PooledQp::new(&domain, sizes, with_probes, &init)?;
            let (queues, state, _) = Self::around(new, &runtime.monitor())?;
            (queues, state, None)
        } else {
            let settings = QpSettings {
                domain: shared_domain.clone(),
                is_shared: matches!(choice, DomainChoice::Shared),
                sizes: *sizes,
                with_probes,
                init,
                tag: TypeId::of::<T>(),
                add_queues: |queue_pair, monitor| Ok(Box::new(Self::around(queue_pair, monitor)?)),
            };
            let own = if let DomainChoice::Own(own) = choice { Some(own) } else { None };
            let ready = match taken.filter(|taken| taken.0 == settings) {
                Some(taken) => taken.1,
                None => runtime.take_pooled(
                    (&settings, options.pool as usize),
                    own,
                    path.destination,
                )?,
            };
            let (queues, state, deposit): Prepared<T> =
                *ready.queues.downcast().expect("the tag is a setting");
            // A source port that the user needs again must not stay taken through time-wait.
            let may_return = options.source.is_none_or(|source| source.port() == 0);
            let lease = || Lease::new(deposit, settings, ready.stale_at, path.destination);
            (queues, state, may_return.then(lease))
        };
        handshake.attach(queues.queue_pair.control(), state, lease)?;
        Ok(queues)
    }

    /// Builds the queues around a queue pair in INIT, with a state that reports to `monitor`.
    fn around(queue_pair: PooledQp, monitor: &Weak<dyn Monitor>) -> Result<Prepared<T>> {
        let bell = queue_pair.bell();
        let state = Arc::new(ConnState::new(Some(bell.clone())));
        let report = state.reporter(monitor.clone());
        let InUse { queue_pair, completions, sentry, deposit } = queue_pair.into_use(report)?;
        state.keepalive.get_or_init(|| sentry);
        Ok((
            Self { queue_pair: queue_pair.into(), completions: completions.into(), bell },
            state,
            deposit,
        ))
    }

    /// Posts each of a pool's buffers as a receive.
    pub(crate) fn post_all(&mut self, pool: &Pool, tag: impl Fn() -> T) -> Result<()> {
        let mut receives = self.queue_pair.recv_batch();
        while let Ok(buffer) = pool.take() {
            receives.recv(buffer, tag())?;
        }
        Ok(receives.submit()?)
    }
}
