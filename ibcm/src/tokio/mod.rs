//! Connections, streams, datagrams and queues for [tokio](https://tokio.rs).
//!
//! ```
//! # async fn example() -> Result<(), ibcm::Error> {
//! use ibcm::tokio::{Connection, Listener};
//!
//! let stack = ibcm::Stack::on("soft")?;
//! let listener = Listener::bind(&stack, "0.0.0.0:7471").await?;
//! let server = tokio::spawn(async move { listener.accept().await?.recv().await });
//!
//! let client = Connection::connect(&stack, (stack.addresses()[0], 7471)).await?;
//! client.send(b"hello").await?;
//! assert_eq!(server.await.unwrap()?, Some(b"hello".to_vec()));
//! # Ok(())
//! # }
//! # let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
//! # runtime.block_on(example()).unwrap();
//! ```
//!
//! Each object is driven by the runtime that it was made in, which needs I/O and timers. Slow
//! calls, and all that a drop destroys, go to at most four worker threads of ibcm's own.
//!
//! | You want | Use |
//! |---|---|
//! | Bytes, as over TCP | [`Stream`], [`Listener::accept_stream`] |
//! | Messages, reads and writes, by copy | [`Connection::connect`], [`Listener::accept`] |
//! | Your own buffers, loans and windows | [`Route::prepare`], [`Request::prepare`], [`register_pool`], [`window`] |
//! | Many connections on one task | [`CompletionQueue`], [`Route::adopt`], [`Request::adopt`] |
//! | Datagrams and multicast | [`Datagram`] |
//! | rdma_cm's IDs and events | [`cm`] |
//! | To stop, with every peer told | [`shut_down_gracefully`] |
//!
//! # Errors
//!
//! A call fails as its blocking counterpart does. It can also fail with
//! [`WrongState`](crate::ErrorKind::WrongState) if it is not made in a runtime with I/O and timers,
//! and with [`Stopped`](crate::ErrorKind::Stopped) once its object's runtime has shut down.
//!
//! # Dropping a future
//!
//! Any future may be dropped at any point. One that was never polled has done nothing, apart from
//! dropping what it was given.
//!
//! | Future | After a drop |
//! |---|---|
//! | `recv`, `recv_from`, a stream's read or `peek`, `next_completion`, a completion queue's `next` | Nothing is taken |
//! | The listener's `accept`, `accept_stream` and `next_request`, and `next_event` | The next call of the same method gets its result |
//! | `send`, `write`, `read`, an atomic operation, `send_to` | It goes whole, in its place in the order, or not at all. **A write may land much later**: await [`Connection::wait_settled`] before its target is used again |
//! | A stream's write | Only what a finished poll has counted is written |
//! | A stream's `flush`, `shutdown` and `finish` | The data and the end of file still go |
//! | `connect`, and a route's or a request's `prepare`, `adopt`, `with_paths` and `accept` | The request is withdrawn or refused, or the connection ended |
//! | `close`, `reject`, `join`, `leave`, `grow`, [`shut_down_gracefully`], the calls of an [ID](cm::Id) | It goes on, unless it was still waiting for an earlier `join`, `leave` or `grow` |
//! | `bind`, `resolve`, `look_up`, `peer`, `addresses`, `new`, `create`, `add`, `shared_receive_queue`, [`register_pool`], [`expose`], [`window`], [`run_on_worker`] | A worker drops what was made |
//! | `closed`, `wait_confirmed`, `wait_settled` | Nothing changes |
//!
//! # What runs on the caller's thread
//!
//! Posting and polling do, and on a soft device or rxe that includes the sending itself. So does
//! the registration of a loan, and its end, on rxe or on a device without windows. After a failure,
//! a poll may make the one system call that flushes the queue pair.

mod buffers;
mod busy_polling;
mod calls;
pub mod cm;
mod completion_queue;
mod datagram;
mod driver;
mod flow;
mod halves;
mod handle;
mod link;
mod listener;
mod lookups;
mod messages;
mod notifications;
mod open;
mod pool;
mod queues;
mod request;
mod route;
mod slow;
mod stream;
mod support;

pub use completion_queue::{CompletionQueue, Event, NewQueuePair, QpTemplate};
pub use datagram::Datagram;
pub use halves::{OwnedReadHalf, OwnedWriteHalf};
pub use listener::Listener;
pub use open::{Connection, Messages};
pub use pool::DropOnWorker;
pub use queues::Queues;
pub use request::Request;
pub use route::Route;
pub use slow::{expose, register_pool, run_on_worker, shut_down_gracefully, window};
pub use stream::Stream;
