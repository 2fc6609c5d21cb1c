//! `rdma_connect`, `rdma_accept`, `rdma_reject`, `rdma_disconnect` and the related calls. The stack
//! exchanges the CM messages. This module converts the program's parameters, and moves the ID's
//! queue pair to match, if it has one.

use std::ffi::{c_int, c_void};

use ibcm::cm::{IdState, Parameters};
use ibcm::mad::Qpn;
use ibcm::mad::cm::Ece;
use ibcm::{ConnParams, RejectReason};
use ibcm_datapath::verbs::abi::Qp;

use crate::abi::{self, CmId, ConnParam, MAX_READS};
use crate::calls::{start, with};
use crate::entry::bytes;
use crate::error::{Error, Result, require};
use crate::identifier::Identifier;
use crate::transitions::follow_ece;

const MAX_RETRIES: u8 = 7;
const QPN_BITS: u32 = 0xff_ffff;

impl Identifier {
    /// Converts an `rdma_conn_param`, which may be null. The ID's queue pair overrides `qp_num` and
    /// `srq`. The default retry counts are those of rdma-core's `ucma_copy_conn_param_to_kern`. The
    /// program's pointers must be valid.
    unsafe fn parameters(&self, given: *const ConnParam) -> Result<Parameters> {
        // SAFETY: the program has it from libibverbs, and the guard keeps it.
        let read = |(own, _using): (*mut Qp, _)| unsafe { ((*own).qp_num, !(*own).srq.is_null()) };
        // SAFETY: the caller's promise.
        let (given, queue_pair) = (unsafe { given.as_ref() }, self.queue_pair().map(read));
        self.device()?;
        let needs_number = self.public.ps.get() == abi::RDMA_PS_TCP;
        require(
            given.is_some() || queue_pair.is_some() || !needs_number,
            "there is neither a queue pair nor a conn_param",
        )?;
        let usual = ConnParam {
            responder_resources: MAX_READS,
            initiator_depth: MAX_READS,
            retry_count: MAX_RETRIES,
            rnr_retry_count: MAX_RETRIES,
            ..ConnParam::default()
        };
        let (given, state) = (given.unwrap_or(&usual), self.state.lock());
        let depth = |given| match given {
            _ if self.is_for_datagrams() => Some(0),
            MAX_READS => None,
            _ => Some(given),
        };
        let mut parameters = Parameters::default();
        parameters.responder_resources = depth(given.responder_resources);
        parameters.initiator_depth = depth(given.initiator_depth);
        parameters.retry_count = given.retry_count.min(MAX_RETRIES);
        parameters.rnr_retry_count = given.rnr_retry_count.min(MAX_RETRIES);
        parameters.flow_control = given.flow_control & 1 != 0;
        let (qpn, srq) = queue_pair.unwrap_or((given.qp_num, given.srq != 0));
        (parameters.qpn, parameters.srq) = (Some(Qpn(qpn & QPN_BITS)), srq);
        parameters.ece = state.our_ece;
        // SAFETY: the caller's promise.
        parameters.private_data = [&state.private_data_prefix[..], unsafe {
            bytes(given.private_data, given.private_data_len.into())
        }]
        .concat();
        Ok(parameters)
    }

    unsafe fn accept(&self, given: *const ConnParam) -> Result<()> {
        require(
            !given.is_null() || self.has_queue_pair(),
            "there is neither a queue pair nor a conn_param",
        )?;
        // Programs older than `rdma_establish` call `rdma_accept` on the active side to send the
        // RTU.
        if self.id.state() == IdState::Responded && !self.has_queue_pair() {
            return Ok(self.id.establish()?);
        }
        // SAFETY: the caller's promise.
        let mut parameters = unsafe { self.parameters(given) }?;
        parameters.ece.vendor = self.state.lock().their_ece.vendor;
        if !self.is_for_datagrams() {
            self.id.set_depths(&parameters)?;
            self.make_ready()?;
        }
        self.id.accept(&parameters).map_err(|error| {
            self.flush().ok();
            // Like Linux's `rdma_accept`, a failed accept rejects the request.
            self.id.reject(&[]).ok();
            error.into()
        })
    }

    /// Handles a REP for an ID with a queue pair: moves the queue pair to RTS and sends the RTU. On
    /// a failure it moves the queue pair to ERR, as rdma-core's `ucma_process_conn_resp` does.
    pub fn on_connect_response(&self, theirs: &ConnParams) -> Result<()> {
        let ours = self.state.lock().our_ece;
        let follow = || {
            require(
                [0, ours.vendor].contains(&theirs.ece.vendor),
                "the peer answered with another vendor's options",
            )?;
            if let Some((queue_pair, _using)) = self.queue_pair().filter(|_| ours != Ece::default())
            {
                follow_ece(queue_pair, ours, theirs.ece)?;
            }
            self.make_ready()?;
            Ok(self.id.establish()?)
        };
        follow().inspect_err(|_| {
            self.flush().ok();
            self.id.abandon();
        })
    }

    fn disconnect(&self) -> Result<()> {
        use IdState::{
            Abandoned, Accepting, Closed, Connected, Connecting, Disconnecting, Listening,
            Requested, Responded,
        };
        // The ID was disconnected when its device was removed.
        if self.id.state() == IdState::Removed {
            return Ok(());
        }
        self.device()?;
        self.flush()?;
        match self.id.state() {
            Accepting | Connected | Closed if !self.is_for_datagrams() => {
                self.id.disconnect().or(Ok(()))
            }
            // In these states Linux's `rdma_disconnect` sends nothing, and still succeeds.
            Listening | Connecting | Requested | Responded | Disconnecting | Closed | Abandoned => {
                Ok(())
            }
            _ => Err(Error::invalid("the ID has never had a connection")),
        }
    }

    /// Establishes a connection whose first packet came before its RTU. If it is established
    /// already, this fails with `EISCONN`, as Linux's `cm_establish` does.
    fn notify(&self, event: u32) -> Result<()> {
        require(
            event == abi::IBV_EVENT_COMM_EST,
            "the only event to tell of is IBV_EVENT_COMM_EST",
        )?;
        self.id.notify().map_err(|error| match self.id.state() {
            IdState::Connected => {
                Error::new(libc::EISCONN, "the connection is established already")
            }
            _ => error.into(),
        })
    }
}

unsafe fn reject(
    name: &str,
    id: *const CmId,
    reason: RejectReason,
    data: *const c_void,
    length: u8,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        with(name, id, |identifier| {
            Ok(identifier.id.reject_for(reason, bytes(data, length.into()))?)
        })
    }
}

export! { "1.0"
    fn rdma_connect(id: *const CmId, given: *const ConnParam) -> c_int {
        // SAFETY: the program's promise.
        unsafe { start("rdma_connect", id, |identifier| {
            let parameters = identifier.parameters(given)?;
            identifier.find_listener()?;
            Ok(identifier.id.connect(&parameters)?)
        }) }
    }

    fn rdma_accept(id: *const CmId, given: *const ConnParam) -> c_int {
        const NAME: &str = "rdma_accept";
        // SAFETY: the program's promise.
        unsafe {
            match id.cast::<Identifier>().as_ref().is_some_and(Identifier::is_for_datagrams) {
                // No event follows.
                true => with(NAME, id, |identifier| identifier.accept(given).map(|()| identifier.drop_event())),
                false => start(NAME, id, |identifier| identifier.accept(given)),
            }
        }
    }

    fn rdma_reject(id: *const CmId, data: *const c_void, length: u8) -> c_int {
        // SAFETY: the program's promise.
        unsafe { reject("rdma_reject", id, RejectReason::Consumer, data, length) }
    }

    fn rdma_notify(id: *const CmId, event: u32) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_notify", id, |identifier| identifier.notify(event)) }
    }

    fn rdma_disconnect(id: *const CmId) -> c_int {
        // SAFETY: the program's promise.
        unsafe { start("rdma_disconnect", id, Identifier::disconnect) }
    }
}

export! { "1.2"
    fn rdma_establish(id: *const CmId) -> c_int {
        let establish = |identifier: &Identifier| {
            require(!identifier.has_queue_pair(), "the ID has a queue pair, and establishes by itself")?;
            Ok(identifier.id.establish()?)
        };
        // SAFETY: the program's promise.
        unsafe { with("rdma_establish", id, establish) }
    }
}

export! { "1.3"
    fn rdma_reject_ece(id: *const CmId, data: *const c_void, length: u8) -> c_int {
        const VENDOR_OPTION_UNSUPPORTED: u16 = 35;
        // SAFETY: the program's promise.
        unsafe { reject("rdma_reject_ece", id, VENDOR_OPTION_UNSUPPORTED.into(), data, length) }
    }
}
