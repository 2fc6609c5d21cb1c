//! Records the MADs and the data that pass between the two stacks of `demo`, and draws them as a
//! ladder diagram.

use std::sync::Arc;
use std::time::Instant;

use ibcm::Builder;
use ibcm::mad::cm::{CmMad, Message};
use ibcm::mad::port::{Direction, Envelope, TappedPort};
use ibcm_sys::Mutex;
use serde_json::{Value, json};

use crate::{Failure, Result};

const WIDTH: usize = 34;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

struct Step {
    at: Instant,
    from: Side,
    is_mad: bool,
    name: &'static str,
    detail: String,
}

#[derive(Clone, Default)]
pub struct Ladder(Arc<Mutex<Vec<Step>>>);

impl Ladder {
    /// Wraps the ports of a stack, so that every CM MAD that it sends is recorded.
    pub fn tap(&self, builder: Builder, from: Side) -> Builder {
        let ladder = self.clone();
        let observer = move |direction: Direction, mad: &Envelope| {
            if let (Direction::Sent, Ok(CmMad { message, .. })) =
                (direction, CmMad::parse(&mad.bytes))
            {
                let (name, detail) = (message.name(), describe(&message));
                ladder.0.lock().push(Step { at: Instant::now(), from, is_mad: true, name, detail });
            }
        };
        builder.wrap_ports(move |port| Arc::new(TappedPort::new(port, observer.clone())))
    }

    /// Checks that the data arrived as it was sent, and records the transfer.
    pub fn verify(
        &self,
        from: Side,
        name: &'static str,
        sent: &[u8],
        arrived: &[u8],
        purpose: &str,
    ) -> Result<()> {
        if sent != arrived {
            return Err(Failure::Peer(format!("the data of the {name} arrived changed")));
        }
        let detail = format!("{} bytes {purpose}", sent.len());
        self.0.lock().push(Step { at: Instant::now(), from, is_mad: false, name, detail });
        Ok(())
    }

    pub fn draw(&self, client: &str, server: &str) -> String {
        let mut lines = vec![
            format!("{:11}{:<WIDTH$}  server", "", "client"),
            format!("{:>9}  {client:<WIDTH$}  {server}", "ms"),
        ];
        lines.extend(self.each(|step, time| {
            let label = format!(" {} ", step.name);
            let shaft = WIDTH - 1;
            let shaft =
                if step.is_mad { format!("{label:-^shaft$}") } else { format!("{label:=^shaft$}") };
            let arrow = match step.from {
                Side::Client => format!("{shaft}>"),
                Side::Server => format!("<{shaft}"),
            };
            format!("{time:9.3}  |{arrow}| {}", step.detail)
        }));
        lines.join("\n")
    }

    pub fn to_json(&self) -> Vec<Value> {
        self.each(|step, time| {
            json!({
                "ms": time,
                "from": if step.from == Side::Client { "client" } else { "server" },
                "kind": if step.is_mad { "mad" } else { "data" },
                "name": step.name,
                "detail": step.detail,
            })
        })
    }

    /// Calls `show` with each step and its time in milliseconds since the first.
    fn each<T>(&self, show: impl Fn(&Step, f64) -> T) -> Vec<T> {
        let steps = self.0.lock();
        let since_first = |step: &Step| (step.at - steps[0].at).as_micros() as f64 / 1e3;
        steps.iter().map(|step| show(step, since_first(step))).collect()
    }
}

fn describe(message: &Message) -> String {
    match message {
        Message::Request(request) => {
            let (port, qpn, mtu) = (request.service_id.port(), request.qpn, request.mtu);
            format!("port {port}, QP {qpn}, MTU {mtu}")
        }
        Message::Reply(reply) => format!("accepted, QP {}", reply.qpn),
        Message::Rtu(_) => "ready to use".into(),
        Message::DisconnectRequest(_) => "disconnect".into(),
        Message::DisconnectReply(_) => "disconnected".into(),
        Message::SidrRequest(lookup) => {
            format!("who serves UDP port {}?", lookup.service_id.port())
        }
        Message::SidrReply(answer) => format!("QP {}, Q_Key {:#x}", answer.qpn, answer.qkey),
        _ => String::new(),
    }
}
