//! Listeners, connections, streams and datagrams for [tokio](https://tokio.rs).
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
//! Each is driven by the runtime that it was made in, which needs I/O and timers, and fails once
//! that has shut down. Slow calls, and all that a drop destroys, go to at most four workers.
//!
//! Any future may be dropped at any point. A dropped receive or accept loses nothing, and a dropped
//! send goes whole, in its place in the order, or not at all.

mod buffers;
mod calls;
mod connection;
mod datagram;
mod driver;
mod link;
mod listener;
mod lookups;
mod pool;
mod stream;
mod support;

pub use connection::Connection;
pub use datagram::Datagram;
pub use listener::{Listener, Request};
pub use stream::Stream;
