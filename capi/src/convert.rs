//! Converts the stack's events into `rdma_cm_event`s, when the program reads them. It also does the
//! work that goes with an event, as rdma-core's `rdma_get_cm_event` does: it creates the ID for a
//! request, moves the queue pair to RTS on a REP, and moves it to ERR on a REJ.

use std::ffi::c_int;
use std::time::Duration;

use ibcm::ConnParams;
use ibcm::cm::{EventKind, Id};
use ibcm_datapath::verbs::raw_address;

use crate::abi::{self, CmEvent};
use crate::channel::Channel;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::identifier::{Identifier, identifiers};

impl Event {
    /// Creates the program's ID for a connect request, and points the event at it.
    fn take_request(&mut self, id: Id, params: ConnParams) -> Result<()> {
        let (listener, state) = (&self.owner.public, self.owner.state.lock());
        let (channel, is_synchronous) = (state.channel.clone(), state.is_synchronous);
        let alias = state.local_alias;
        drop(state);
        let channel = if is_synchronous { Channel::new()? } else { channel };
        // The listener may have moved since the request was taken.
        id.migrate(&channel.events)?;
        // On Linux, a request's ID does not inherit the listener's ACK timeout.
        id.configure(|options| options.ack_timeout = None)?;
        let new = Identifier::adopt(
            id,
            channel,
            is_synchronous,
            listener.context.get(),
            listener.ps.get(),
            listener.qp_type.get(),
        );
        new.state.lock().their_ece = params.ece;
        new.show_request_on_host(alias);
        new.watch_peer()
            .and_then(|()| new.update_addresses())
            .inspect_err(|_| drop(new.destroy()))?;
        (self.public.listen_id, self.public.id) = (self.public.id, new.pointer());
        if new.is_for_datagrams() {
            self.set_private_data(params.private_data)
        } else {
            new.update_path();
            self.set_params(params)
        }
        Ok(())
    }

    /// Fills in the event and returns its `RDMA_CM_EVENT_*` type, or `None` if the program is not
    /// to see it.
    fn describe(&mut self, kind: EventKind) -> Option<u32> {
        let owner = self.owner.clone();
        Some(match kind {
            EventKind::AddressResolved => self.either(
                owner.update_addresses(),
                abi::RDMA_CM_EVENT_ADDR_RESOLVED,
                abi::RDMA_CM_EVENT_ADDR_ERROR,
            ),
            EventKind::AddressError(error) => self.fail(error, abi::RDMA_CM_EVENT_ADDR_ERROR),
            EventKind::RouteResolved => {
                owner.update_path();
                abi::RDMA_CM_EVENT_ROUTE_RESOLVED
            }
            EventKind::RouteError(error) => self.fail(error, abi::RDMA_CM_EVENT_ROUTE_ERROR),
            EventKind::ConnectRequest(id, params) => {
                self.take_request(id, params)
                    .map_err(|error| error.log("a request is refused"))
                    .ok()?;
                abi::RDMA_CM_EVENT_CONNECT_REQUEST
            }
            EventKind::ConnectResponse(params) => {
                owner.state.lock().their_ece = params.ece;
                let followed = owner.has_queue_pair().then(|| owner.on_connect_response(&params));
                self.set_params(params);
                followed.map_or(abi::RDMA_CM_EVENT_CONNECT_RESPONSE, |outcome| {
                    self.either(
                        outcome,
                        abi::RDMA_CM_EVENT_ESTABLISHED,
                        abi::RDMA_CM_EVENT_CONNECT_ERROR,
                    )
                })
            }
            EventKind::Established(_) => abi::RDMA_CM_EVENT_ESTABLISHED,
            EventKind::Rejected(rejection) => {
                tracing::info!("RDMA_CM_EVENT_REJECTED: {rejection}");
                owner.flush().ok();
                self.public.status = u16::from(rejection.reason).into();
                self.set_private_data(rejection.private_data);
                abi::RDMA_CM_EVENT_REJECTED
            }
            unanswered @ EventKind::Unreachable => {
                self.fail(unanswered.into_result().err()?, abi::RDMA_CM_EVENT_UNREACHABLE)
            }
            EventKind::Disconnected if owner.id.disconnect_timed_out() => {
                let silence = Error::new(libc::ETIMEDOUT, "the peer never answered our DREQ");
                self.fail(silence, abi::RDMA_CM_EVENT_DISCONNECTED)
            }
            EventKind::Disconnected => abi::RDMA_CM_EVENT_DISCONNECTED,
            EventKind::DeviceRemoval => abi::RDMA_CM_EVENT_DEVICE_REMOVAL,
            EventKind::AddressChange(cause) => {
                tracing::info!("RDMA_CM_EVENT_ADDR_CHANGE: {cause}");
                abi::RDMA_CM_EVENT_ADDR_CHANGE
            }
            EventKind::TimeWaitExit => abi::RDMA_CM_EVENT_TIMEWAIT_EXIT,
            EventKind::ServiceFound(found) => {
                self.public.param.ud.ah_attr =
                    raw_address(found.address, owner.public.port_num.get());
                (self.public.param.ud.qp_num, self.public.param.ud.qkey) =
                    (found.qpn.0, found.qkey);
                self.set_private_data(found.private_data);
                abi::RDMA_CM_EVENT_ESTABLISHED
            }
            EventKind::LookupError(error) => match error.lookup_refusal() {
                Some((status, private_data)) => {
                    tracing::info!("RDMA_CM_EVENT_UNREACHABLE: {error}");
                    self.public.status = c_int::from(u8::from(status));
                    self.set_private_data(private_data.to_vec());
                    abi::RDMA_CM_EVENT_UNREACHABLE
                }
                None => self.fail(Error::invalid(error), abi::RDMA_CM_EVENT_ADDR_ERROR),
            },
            EventKind::Joined(address, group) => owner.describe_join(self, address, Ok(group))?,
            EventKind::JoinError(address, error) => {
                owner.describe_join(self, address, Err(error))?
            }
            EventKind::Posted { kind, status, argument } => {
                (self.public.status, self.public.param.arg) = (status, argument);
                kind
            }
            _ => return None,
        })
    }
}

impl Channel {
    /// The next event, if one comes within `timeout`.
    pub fn take_event(&self, timeout: Duration) -> Result<Option<*mut CmEvent>> {
        while let Some(event) = self.events.next_event_timeout(timeout)? {
            let owner = identifiers().lock().get(&event.id).cloned();
            let Some(mut held) = owner.and_then(Event::hold) else { continue };
            if let Some(kind) = held.describe(event.kind) {
                held.name(kind);
                return Ok(Some(Box::into_raw(held).cast()));
            }
        }
        Ok(None)
    }
}
