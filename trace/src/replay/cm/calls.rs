//! Infers from a captured frame which call the application must have made, such as connect, accept
//! or reject, and makes that call on our endpoint. `side` then compares the MAD that results.

use ibcm_cm_core::{ReadDepths, RepParams, ReqParams, State};
use ibcm_mad::CommId;
use ibcm_mad::cm::{AlternatePathStatus, Answered, Message, Reject, Reply, Request};

use super::checks::queue_pair_of;
use super::handshake::{CmFrame, Handshake};
use super::side::Side;
use crate::replay::choices::low_half;
use crate::replay::report::Outcome;

impl Side<'_> {
    /// Makes the call that leads to `frame`, if there is one and the state allows it. Errors are
    /// ignored: a refused call sends nothing, and `send` reports that if no later call succeeds.
    pub fn call_for(&mut self, frame: &CmFrame) -> Outcome {
        let Some(handshake) = self.handshake else { return Ok(()) };
        let (now, id) = (self.now, self.id);
        self.choices.next().transaction_id = low_half(frame.mad.transaction_id);
        match (&frame.mad.message, self.state()) {
            (Message::Request(request), _) if self.active && id == CommId(0) => {
                self.connect(handshake, request);
            }
            (Message::Mra(mra), _) => self.admit(handshake, mra.sender),
            (Message::Reply(reply), _) => {
                self.admit(handshake, reply.sender);
                if self.state() == State::RequestReceived {
                    self.accept(frame, handshake.request, reply)?;
                }
            }
            (Message::Reject(reject), _) => self.reject(handshake, reject),
            (Message::Rtu(_), _) => _ = self.cm.send_rtu(now, id),
            (Message::DisconnectRequest(_), State::Established)
            | (Message::DisconnectReply(_), State::DisconnectReceived) => {
                _ = self.cm.disconnect(now, id);
            }
            (Message::LoadAlternatePath(proposal), _) => {
                let link = handshake.own_link(self.active, &proposal.path);
                _ = self.cm.load_alternate(now, id, link);
            }
            (Message::AlternatePathResponse(response), _) => {
                // Nothing of the link shows in an APR.
                let link = handshake.own_link(self.active, &handshake.request.primary);
                let is_loaded = response.status == AlternatePathStatus::Loaded;
                _ = self.cm.answer_alternate(
                    now,
                    id,
                    is_loaded.then_some(link).ok_or(response.status),
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn connect(&mut self, handshake: Handshake<'_>, request: &Request) {
        let Request { responder_resources, initiator_depth, .. } = *request;
        let proposal = ReqParams {
            service_id: request.service_id,
            transport: request.transport,
            ece: request.ece,
            qpn: request.qpn,
            psn: Some(request.starting_psn),
            depths: ReadDepths { responder_resources, initiator_depth },
            retry_count: request.retry_count,
            rnr_retry_count: request.rnr_retry_count,
            flow_control: request.flow_control,
            srq: request.srq,
            cm_timeout: request.remote_cm_timeout,
            max_cm_retries: request.max_cm_retries,
            alternate: request.alternate_path().map(|path| handshake.own_link(true, path)),
            private_data: request.private_data,
        };
        self.choices.next().comm_id = request.sender.0;
        self.id = self.cm.connect(self.now, handshake.own_link(true, &request.primary), &proposal);
    }

    fn admit(&mut self, handshake: Handshake<'_>, id: CommId) {
        let Some(incoming) = self.incoming.take() else { return };
        let Handshake { request, reply } = handshake;
        // A repeat of a request that was refused is a new one.
        self.cm.release(self.now, self.id);
        self.choices.next().comm_id = id.0;
        self.choices.next().psn = reply.map_or(0, |reply| reply.starting_psn.0);
        let link = |path| handshake.link(false, request.path_back(path));
        let takes_alternate = reply.is_some_and(|reply| reply.failover == 0);
        let alternate = request.alternate_path().filter(|_| takes_alternate).map(link);
        self.id = self.cm.admit(incoming, link(&request.primary), alternate);
    }

    fn accept(&mut self, frame: &CmFrame, request: &Request, reply: &Reply) -> Outcome {
        let Reply { ece, rnr_retry_count, flow_control, srq, private_data, .. } = *reply;
        let Reply { responder_resources, initiator_depth, .. } = *reply;
        self.check_offered_depths(frame, request)?;
        _ = self.cm.set_depths(self.id, ReadDepths { responder_resources, initiator_depth });
        self.check_queue_pair(frame, request, reply)?;
        let qpn = queue_pair_of(request, reply);
        let acceptance = RepParams { ece, qpn, rnr_retry_count, flow_control, srq, private_data };
        _ = self.cm.accept(self.now, self.id, &acceptance);
        Ok(())
    }

    fn reject(&mut self, handshake: Handshake<'_>, reject: &Reject) {
        // Linux's `cm_format_rej` puts no local comm ID in the REJ of a REQ, unless it has sent an
        // MRA.
        if reject.sender == CommId(0)
            && let Some(incoming) = self.incoming.take()
        {
            return self.cm.refuse(incoming, reject.reason);
        }
        self.admit(handshake, reject.sender);
        match (self.state(), reject.answered) {
            (State::RequestSent, Answered::Reply) => {}
            (State::RequestSent, _) => self.cm.release(self.now, self.id),
            _ => _ = self.cm.reject(self.now, self.id, reject.reason, reject.private_data),
        }
    }
}
