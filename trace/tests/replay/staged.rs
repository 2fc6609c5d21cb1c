//! Exchanges that no recording has, made of a recording's REQ and REP.

use std::time::Duration;

use crate::recordings::pcap;
use ibcm_mad::CommId;
use ibcm_mad::cm::*;
use ibcm_test_kit::replay::*;
use ibcm_trace::Captured;
use ibcm_trace::replay::Verdict;

const CLIENT: usize = 0;
const SERVER: usize = 1;

struct Stage {
    mads: Vec<Captured>,
    request: Request,
    reply: Reply,
}

impl Stage {
    /// Starts from the first `frames` messages of a recorded REQ, REP and RTU.
    fn after(frames: usize) -> Self {
        let mut mads = pcap("rping-ipv4");
        let message = |at: usize| CmMad::parse(&mads[at].bytes).unwrap().message;
        let (Message::Request(request), Message::Reply(reply)) = (message(0), message(1)) else {
            panic!()
        };
        mads.truncate(frames);
        Self { mads, request, reply }
    }

    fn sends(&mut self, side: usize, message: Message) {
        let (first, last) = (&self.mads[0], self.mads.last().unwrap());
        let mad = CmMad { message, ..CmMad::parse(&first.bytes).unwrap() };
        let ends = [first.source, first.destination];
        self.mads.push(Captured {
            frame: last.frame + 1,
            time: last.time + Duration::from_secs(1),
            source: ends[side],
            destination: ends[1 - side],
            observation: Default::default(),
            bytes: mad.encode().try_into().unwrap(),
        });
    }

    fn ids(&self, side: usize) -> (CommId, CommId) {
        let ids = [self.request.sender, self.reply.sender];
        (ids[side], ids[1 - side])
    }

    fn rejection(&self, side: usize, answered: Answered) -> Reject {
        let ((sender, receiver), reason) = (self.ids(side), RejectReason::Consumer);
        let info = AdditionalInfo::EMPTY;
        Reject { sender, receiver, answered, reason, info, private_data: [7; 148] }
    }

    #[track_caller]
    fn is_clean(&self) {
        assert_eq!(verdicts(&self.mads), [Verdict::Clean]);
    }
}

#[test]
fn either_application_may_reject() {
    for (frames, side, answered) in
        [(1, SERVER, Answered::Request), (2, CLIENT, Answered::Reply), (2, SERVER, Answered::Other)]
    {
        let mut stage = Stage::after(frames);
        stage.sends(side, Message::Reject(stage.rejection(side, answered)));
        stage.is_clean();
    }
}

#[test]
fn a_client_may_give_up() {
    let mut stage = Stage::after(1);
    let reject = Reject {
        receiver: CommId(0),
        reason: RejectReason::Timeout,
        info: AdditionalInfo::new(&stage.request.node_guid.0.to_be_bytes()).unwrap(),
        private_data: [0; 148],
        ..stage.rejection(CLIENT, Answered::Other)
    };
    stage.sends(CLIENT, Message::Reject(reject));
    stage.is_clean();
}

#[test]
fn an_mra_may_come_before_any_repeat() {
    let mut stage = Stage::after(1);
    let (sender, receiver) = stage.ids(SERVER);
    let (answered, service_timeout) = (Answered::Request, stage.request.local_cm_timeout);
    let mra = Mra { sender, receiver, answered, service_timeout, private_data: [0; 222] };
    stage.sends(SERVER, Message::Mra(mra));
    stage.sends(SERVER, Message::Reply(stage.reply.clone()));
    stage.sends(CLIENT, Message::Rtu(Rtu::new(receiver, sender)));
    stage.is_clean();
}

#[test]
fn data_may_stand_in_for_the_rtu() {
    let mut stage = Stage::after(2);
    let ((sender, receiver), receiver_qpn) = (stage.ids(SERVER), stage.request.qpn);
    let request = DisconnectRequest { sender, receiver, receiver_qpn, private_data: [0; 220] };
    stage.sends(SERVER, Message::DisconnectRequest(request));
    let partial = Verdict::Partial("the trace has no answer to its DREQ".into());
    assert_eq!(verdicts(&stage.mads), [partial]);
}

#[test]
fn a_lost_drep_is_sent_again() {
    let mut stage = Stage::after(3);
    let ((sender, receiver), receiver_qpn) = (stage.ids(CLIENT), stage.reply.qpn);
    let request = DisconnectRequest { sender, receiver, receiver_qpn, private_data: [0; 220] };
    for _ in 0..2 {
        stage.sends(CLIENT, Message::DisconnectRequest(request.clone()));
        stage.sends(SERVER, Message::DisconnectReply(Rtu::new(receiver, sender)));
    }
    stage.is_clean();
}

#[test]
fn an_alternate_path_may_be_loaded() {
    let mut stage = Stage::after(3);
    let (sender, receiver) = stage.ids(CLIENT);
    let proposal = LoadAlternatePath {
        sender,
        receiver,
        receiver_qpn: stage.reply.qpn,
        remote_cm_timeout: stage.request.remote_cm_timeout,
        path: stage.request.primary,
        private_data: [0; 168],
    };
    let response = AlternatePathResponse {
        sender: receiver,
        receiver: sender,
        status: AlternatePathStatus::Loaded,
        info: AdditionalInfo::EMPTY,
        private_data: [0; 148],
    };
    stage.sends(CLIENT, Message::LoadAlternatePath(proposal.clone()));
    stage.sends(CLIENT, Message::LoadAlternatePath(proposal));
    stage.sends(SERVER, Message::AlternatePathResponse(response));
    stage.is_clean();
}

#[test]
fn depths_that_differ_each_way_are_crossed() {
    let mut stage = Stage::after(1);
    let request = Request { responder_resources: 2, initiator_depth: 5, ..stage.request.clone() };
    let reply = Reply { responder_resources: 4, initiator_depth: 1, ..stage.reply.clone() };
    stage.sends(CLIENT, Message::Request(request));
    stage.sends(SERVER, Message::Reply(reply));
    let (sender, receiver) = stage.ids(CLIENT);
    stage.sends(CLIENT, Message::Rtu(Rtu::new(sender, receiver)));
    stage.mads.remove(0);
    stage.is_clean();
}

#[test]
fn early_copies_use_up_no_resends_and_may_cross_their_answers() {
    let mut stage = Stage::after(1);
    let (request, reply) =
        (Message::Request(stage.request.clone()), Message::Reply(stage.reply.clone()));
    let (sender, receiver) = stage.ids(CLIENT);
    (0..23).for_each(|_| stage.sends(CLIENT, request.clone()));
    stage.sends(SERVER, reply.clone());
    stage.sends(CLIENT, request);
    stage.sends(SERVER, reply);
    (0..2).for_each(|_| stage.sends(CLIENT, Message::Rtu(Rtu::new(sender, receiver))));
    stage.is_clean();
}

#[test]
fn a_copy_of_a_refused_request_may_get_the_same_rej() {
    let mut stage = Stage::after(1);
    let refusal = Message::Reject(stage.rejection(SERVER, Answered::Request));
    stage.sends(SERVER, refusal.clone());
    stage.sends(CLIENT, Message::Request(stage.request.clone()));
    stage.sends(SERVER, refusal);
    stage.is_clean();
}
