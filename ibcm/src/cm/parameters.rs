//! The parameters that a caller gives to `connect` or `accept`. This file checks them against the
//! device's limits, and fills in the defaults for the REQ or REP.

use ibcm_cm_core::ReadDepths;
use ibcm_datapath::{Limits, QpControl};
use ibcm_mad::Qpn;
use ibcm_mad::cm::Ece;

use crate::{ConnParams, Error, ErrorKind, Result};

pub(crate) const MAX_RETRIES: u8 = 7;

/// Our side's parameters for [`cm::Id::connect`](crate::cm::Id::connect) or
/// [`cm::Id::accept`](crate::cm::Id::accept): an `rdma_conn_param`. The peer's come as
/// [`ConnParams`].
#[doc(alias = "rdma_conn_param")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameters {
    /// How many RDMA reads and atomics we serve at once. By default the device's most, and when
    /// accepting no more than the request asks for.
    pub responder_resources: Option<u8>,
    /// How many RDMA reads and atomics we have outstanding at once. By default the device's most,
    /// and when accepting no more than the client serves.
    pub initiator_depth: Option<u8>,
    /// Resends after a missing ACK, for both ends: at most 7, the default. Only a request has it.
    pub retry_count: u8,
    /// How often the peer resends when we have no receive posted. 7, the default, means no limit.
    pub rnr_retry_count: u8,
    /// Whether our device sends receive credits.
    pub flow_control: bool,
    /// The queue pair's number, if none is attached.
    pub qpn: Option<Qpn>,
    /// Whether that queue pair uses a shared receive queue.
    pub srq: bool,
    /// Our vendor options (ECE), as the device gives them for a queue pair of your own. If this
    /// is left empty, an attached queue pair's are negotiated.
    #[doc(alias("rdma_set_local_ece", "ibv_ece"))]
    pub ece: Ece,
    /// At most 56 bytes in a request, or 92 that start with a zero by AF_IB, and 196 in an
    /// acceptance. For datagrams, 180, 216 and 136.
    pub private_data: Vec<u8>,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            responder_resources: None,
            initiator_depth: None,
            retry_count: MAX_RETRIES,
            rnr_retry_count: MAX_RETRIES,
            flow_control: false,
            qpn: None,
            srq: false,
            ece: Ece::default(),
            private_data: Vec::new(),
        }
    }
}

pub(crate) fn at_most(what: &str, value: u8, most: u8) -> Result<u8> {
    let excess = || {
        Error::new(ErrorKind::InvalidInput, format!("{what} is {value}, but can be at most {most}"))
    };
    (value <= most).then_some(value).ok_or_else(excess)
}

impl Parameters {
    /// `asked` is what a request asks for, which bounds the depths that are left to us.
    pub(crate) fn depths(&self, asked: Option<ReadDepths>, limits: &Limits) -> Result<ReadDepths> {
        let depth = |what, given: Option<u8>, asked: Option<u8>, most: u8| {
            at_most(what, given.unwrap_or(asked.unwrap_or(most).min(most)), most)
        };
        let served = asked.map(|asked| asked.responder_resources);
        let issued = asked.map(|asked| asked.initiator_depth);
        Ok(ReadDepths {
            responder_resources: depth(
                "responder_resources",
                self.responder_resources,
                served,
                limits.responder_resources,
            )?,
            initiator_depth: depth(
                "initiator_depth",
                self.initiator_depth,
                issued,
                limits.initiator_depth,
            )?,
        })
    }

    pub(crate) fn to_conn_params(
        &self,
        attached: Option<&QpControl>,
        asked: Option<ReadDepths>,
        limits: &Limits,
    ) -> Result<ConnParams> {
        let invalid = |cause| Error::new(ErrorKind::InvalidInput, cause);
        let mut params = ConnParams::default();
        let qpn = attached.map(QpControl::number).or(self.qpn);
        params.qpn = qpn.ok_or_else(|| invalid("attach a queue pair, or give its number"))?;
        let ReadDepths { responder_resources, initiator_depth } = self.depths(asked, limits)?;
        (params.responder_resources, params.initiator_depth) =
            (responder_resources, initiator_depth);
        params.retry_count = at_most("retry_count", self.retry_count, MAX_RETRIES)?;
        params.rnr_retry_count = at_most("rnr_retry_count", self.rnr_retry_count, MAX_RETRIES)?;
        if self.ece.vendor >> 24 != 0 {
            return Err(invalid("an ECE vendor has only 24 bits"));
        }
        (params.ece, params.flow_control) = (self.ece, self.flow_control);
        params.srq = attached.map_or(self.srq, QpControl::has_shared_receives);
        params.private_data = self.private_data.clone();
        Ok(params)
    }
}
