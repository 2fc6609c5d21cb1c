//! IDs and event channels: rdma_cm's model, step by step.
//!
//! No call waits for the network; each step's outcome is an [`Event`] on the ID's channel. An ID
//! [with no channel](crate::Stack::synchronous_id) waits for each outcome instead.
//!
//! | Client | Its event | Server | Its event |
//! |---|---|---|---|
//! | [`Id::resolve_address`] | `AddressResolved` | [`Id::bind`], [`Id::listen`] | `ConnectRequest` |
//! | [`Id::resolve_route`] | `RouteResolved` | [`Id::attach`] | |
//! | [`Id::attach`], [`Id::connect`] | `Established` | [`Id::accept`] | `Established` |
//! | [`Id::disconnect`] | `Disconnected` | [`Id::disconnect`] | `Disconnected`, beforehand |
//!
//! An ID for datagrams takes the same steps up to `connect`, which looks the service up and ends in
//! `ServiceFound`; accepting gives the queue pair's number, and no event follows. [`Id::join`]
//! needs only an address of our own.
//!
//! # Example
//!
//! Both ends of a handshake, on one channel:
//!
//! ```
//! # fn main() -> ibcm::Result<()> {
//! use ibcm::cm::{EventKind, Id, Parameters};
//! use ibcm::datapath::{CompletionQueue, QueuePair};
//!
//! fn create_qp(id: &Id) -> ibcm::Result<(QueuePair<()>, CompletionQueue<()>)> {
//!     let (domain, sizes) = (id.domain()?, ibcm::QueueSizes::default());
//!     let mut completions = CompletionQueue::new(domain.device(), sizes.completions())?;
//!     let queue_pair = QueuePair::new(&domain, &mut completions, &sizes)?;
//!     id.attach(queue_pair.control())?;
//!     Ok((queue_pair, completions))
//! }
//!
//! let stack = ibcm::Stack::on("soft")?;
//! let (address, timeout) = ((stack.addresses()[0], 7471), std::time::Duration::from_secs(60));
//! let channel = stack.event_channel();
//! let (listener, client) = (channel.create_id()?, channel.create_id()?);
//! listener.bind(address)?;
//! listener.listen(8)?;
//! client.resolve_address(address, timeout)?;
//!
//! let (mut queues, mut server) = (Vec::new(), None);
//! loop {
//!     let event = channel.next_event()?;
//!     match event.kind.into_result()? {
//!         EventKind::AddressResolved => client.resolve_route(timeout)?,
//!         EventKind::RouteResolved => {
//!             queues.push(create_qp(&client)?);
//!             client.connect(&Parameters::default())?;
//!         }
//!         EventKind::ConnectRequest(id, _) => {
//!             queues.push(create_qp(&id)?);
//!             server.insert(id).accept(&Parameters::default())?;
//!         }
//!         EventKind::Established(_) if event.id == client.key() => break,
//!         _ => {}
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # Porting from librdmacm
//!
//! The middle column keeps your program's steps. The last column shows the call that takes several
//! steps at once, where there is one.
//!
//! | librdmacm | Step by step | At a higher level |
//! |---|---|---|
//! | `rdma_create_event_channel` | [`Stack::event_channel`](crate::Stack::event_channel) | |
//! | `rdma_destroy_event_channel` | Drop the [`EventChannel`] | |
//! | `channel->fd` | [`EventChannel::descriptor`] | [`Listener::descriptor`](crate::Listener::descriptor) |
//! | `rdma_get_cm_event` | [`EventChannel::next_event`] | |
//! | `rdma_ack_cm_event` | Nothing: an [`Event`] owns its data | |
//! | `rdma_event_str` | The `Debug` form of [`EventKind`] | |
//! | `rdma_write_cm_event` | None: use a queue of your own | |
//! | `rdma_create_id` | [`EventChannel::create_id`], [`EventChannel::create_id_of`]; with no channel, [`Stack::synchronous_id`](crate::Stack::synchronous_id) | |
//! | `id->context` | A map of your own, by [`Id::key`] | |
//! | `id->verbs`, `id->pd`, `id->port_num` | [`Id::domain`], [`Id::location`] | [`Connection::domain`](crate::Connection::domain) |
//! | `rdma_migrate_id` | [`Id::migrate`], [`Id::make_synchronous`] | |
//! | `rdma_destroy_id`, `rdma_destroy_ep` | Drop the [`Id`] | Drop the [`Connection`](crate::Connection) or [`Listener`](crate::Listener) |
//! | `rdma_set_option` | [`Id::configure`]; for `RDMA_OPTION_IB_PATH`, [`Id::set_route`] | [`Options`](crate::Options), [`Route::set_paths`](crate::Route::set_paths) |
//! | `rdma_get_devices`, `rdma_free_devices` | [`Stack::device_names`](crate::Stack::device_names), [`Stack::ports`](crate::Stack::ports) | |
//! | `rdma_getaddrinfo`, `rdma_freeaddrinfo`, `rdma_resolve_addrinfo`, `rdma_query_addrinfo` | [`ToAddresses::to_addresses`](crate::ToAddresses::to_addresses) | Pass the name to `connect` or `listen` |
//! | `rdma_create_ep` | | [`Stack::route`](crate::Stack::route); with `RAI_PASSIVE`, [`Stack::listen`](crate::Stack::listen) |
//! | `rdma_bind_addr` | [`Id::bind`] | [`Stack::listen`](crate::Stack::listen), [`Options::source`](crate::Options::source), [`Datagram::bind`](crate::Datagram::bind) |
//! | `rdma_listen` | [`Id::listen`] | [`Stack::listen`](crate::Stack::listen) |
//! | `rdma_get_request` | [`Id::next_request`] | [`Listener::next_request`](crate::Listener::next_request) |
//! | `rdma_resolve_addr` | [`Id::resolve_address`] | [`Stack::resolve`](crate::Stack::resolve) |
//! | `rdma_resolve_route` | [`Id::resolve_route`] | [`Stack::route`](crate::Stack::route) |
//! | `rdma_create_qp`, `rdma_create_qp_ex` | [`QueuePair::new`](crate::datapath::QueuePair::new), then [`Id::attach`] | [`Route::prepare`](crate::Route::prepare), [`Request::prepare`](crate::Request::prepare) |
//! | `rdma_create_srq`, `rdma_create_srq_ex` | [`SharedReceiveQueue::new`](crate::datapath::SharedReceiveQueue::new) | |
//! | `rdma_destroy_qp`, `rdma_destroy_srq` | Drop the queue | |
//! | `rdma_init_qp_attr` | [`Id::qp_attributes`] | |
//! | `rdma_connect` | [`Id::connect`] | [`Stack::connect`](crate::Stack::connect); for UD, [`Datagram::look_up`](crate::Datagram::look_up) |
//! | `rdma_accept` | [`Id::accept`] | [`Listener::accept`](crate::Listener::accept), [`Request::accept`](crate::Request::accept) |
//! | `rdma_reject` | [`Id::reject`] | [`Request::reject`](crate::Request::reject) |
//! | `rdma_reject_ece` | [`Id::reject_for`] | |
//! | `rdma_set_local_ece`, `rdma_get_remote_ece` | [`Parameters::ece`], [`ConnParams::ece`](crate::ConnParams::ece) | The stack negotiates ECE |
//! | `rdma_establish` | [`Id::establish`] | The stack does it |
//! | `rdma_notify` | [`Id::notify`] | The stack does it |
//! | `rdma_disconnect` | [`Id::disconnect`] | [`Connection::disconnect`](crate::Connection::disconnect), [`Connection::close`](crate::Connection::close) |
//! | `rdma_get_local_addr`, `rdma_get_src_port` | [`Id::local_address`] | [`Connection::local_address`](crate::Connection::local_address) |
//! | `rdma_get_peer_addr`, `rdma_get_dst_port` | [`Id::peer_address`] | [`Connection::peer_address`](crate::Connection::peer_address) |
//! | `rdma_join_multicast` | [`Id::join`] | [`Datagram::join`](crate::Datagram::join) |
//! | `rdma_join_multicast_ex` | [`Id::join`], [`Id::join_send_only`] | [`Datagram::join_send_only`](crate::Datagram::join_send_only) |
//! | `rdma_leave_multicast` | [`Id::leave`] | [`Datagram::leave`](crate::Datagram::leave) |
//! | `rdma_reg_msgs` | [`Domain::pool`](crate::Domain::pool), [`Domain::buffer`](crate::Domain::buffer) | The calls that copy need none |
//! | `rdma_reg_read`, `rdma_reg_write` | [`Domain::expose`](crate::Domain::expose) | |
//! | `rdma_dereg_mr` | Drop the memory | |
//! | `rdma_post_recv`, `rdma_post_recvv` | [`QueuePair::post_recv`](crate::datapath::QueuePair::post_recv) | [`Connection::recv`](crate::Connection::recv) |
//! | `rdma_post_send`, `rdma_post_sendv` | [`Batch::send`](crate::datapath::Batch::send) | [`Connection::send`](crate::Connection::send) |
//! | `rdma_post_read`, `rdma_post_readv` | [`Batch::read`](crate::datapath::Batch::read) | [`Connection::read`](crate::Connection::read) |
//! | `rdma_post_write`, `rdma_post_writev` | [`Batch::write`](crate::datapath::Batch::write) | [`Connection::write`](crate::Connection::write) |
//! | `rdma_post_ud_send` | [`DatagramQueuePair::send`](crate::datapath::DatagramQueuePair::send) | [`Datagram::send_to`](crate::Datagram::send_to) |
//! | `rdma_get_send_comp`, `rdma_get_recv_comp` | [`CompletionQueue::poll`](crate::datapath::CompletionQueue::poll) | [`Connection::next_completion`](crate::Connection::next_completion) |
//! | `rsocket` and its family | | [`Stream`](crate::Stream), which cannot talk to an rsocket |
//!
//! A failure is an [`Error`](crate::Error) in place of -1, and
//! [`Error::errno`](crate::Error::errno) gives an `errno` for it. Each `RDMA_CM_EVENT_*` is a
//! variant of [`EventKind`], which a search for the C name finds.

mod alternate;
mod channel;
mod events;
mod groups;
mod handshake;
mod id;
mod parameters;
mod queue;
mod rdmacm;
mod resolving;
mod synchronous;

pub use channel::EventChannel;
pub use ibcm_cm_core::id::{IdKey, IdKind, IdOptions, IdState, QpType, Sharing};
#[doc(hidden)]
pub use ibcm_cm_core::{Choices, CountingChoices};
pub use ibcm_cm_core::{Counters, Dropped, Latencies, Rejects};
pub use id::{Event, EventKind, Id};
pub use parameters::Parameters;
pub(crate) use parameters::{MAX_RETRIES, at_most};
pub use rdmacm::Location;
pub(crate) use resolving::check_psn;

pub use crate::runtime::FoundService;
