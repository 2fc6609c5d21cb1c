//! A task owns the connection, and makes it again whenever it fails. Callers reach it by a channel.

use std::collections::VecDeque;
use std::time::Duration;

use ibcm::{Options, Remedy, Stack, Target};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::Result;
use crate::protocol::*;
use crate::session::Session;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Call {
    pub request: Message,
    /// A put's block. The call keeps it, so that it can be repeated.
    pub block: Vec<u8>,
    /// It gets the reply, and a get's block.
    pub caller: oneshot::Sender<Result<(Message, Vec<u8>)>>,
    /// When it first met a failure.
    failed_at: Option<Instant>,
}

pub type Calls = mpsc::Receiver<Call>;

/// Any number of tasks can share it. Calls that overlap take effect in any order.
pub struct Client {
    calls: mpsc::Sender<Call>,
    task: JoinHandle<()>,
}

impl Client {
    /// `server` has the names or addresses of one server. A call is retried for `retry_for`.
    pub fn new(stack: Stack, server: Vec<Target>, options: Options, retry_for: Duration) -> Self {
        let options = options.private_data(&[GREETING, &rand::random::<ClientId>()].concat());
        Self::spawn(|calls| Connector { stack, server, options, retry_for }.run(calls))
    }

    pub fn spawn<F: Future<Output = ()> + Send + 'static>(run: impl FnOnce(Calls) -> F) -> Self {
        let (calls, queue) = mpsc::channel(MAX_CALLS);
        Self { calls, task: tokio::spawn(run(queue)) }
    }

    pub async fn echo(&self, payload: Payload) -> Result<Payload> {
        let mut request = Message::new(ECHO, 0);
        request.payload = payload;
        Ok(self.call(request, Vec::new()).await?.0.payload)
    }

    /// If it fails or is cancelled, the block is as it was or wholly new.
    pub async fn put(&self, number: u64, block: Vec<u8>) -> Result<()> {
        if block.len() != BLOCK {
            return Err(format!("a block has {BLOCK} bytes, not {}", block.len()).into());
        }
        self.call(Message::new(PUT, number), block).await.map(drop)
    }

    pub async fn get(&self, number: u64) -> Result<Option<Vec<u8>>> {
        let (reply, block) = self.call(Message::new(GET, number), Vec::new()).await?;
        Ok((reply.status == DONE).then_some(block))
    }

    /// Tells the server, which otherwise learns of our exit by its keepalive.
    pub async fn close(self) -> Result<()> {
        drop(self.calls);
        Ok(self.task.await?)
    }

    async fn call(&self, request: Message, block: Vec<u8>) -> Result<(Message, Vec<u8>)> {
        let (caller, answer) = oneshot::channel();
        self.calls.send(Call { request, block, caller, failed_at: None }).await?;
        let (reply, block) = answer.await??;
        match (reply.status, request.operation) {
            (DONE, _) | (MISSING, GET) => Ok((reply, block)),
            (NO_SUCH_BLOCK, _) => Err(format!("the server has no block {}", request.block).into()),
            (status, _) => Err(format!("the server refused, with status {status}").into()),
        }
    }
}

struct Connector {
    stack: Stack,
    server: Vec<Target>,
    options: Options,
    retry_for: Duration,
}

impl Connector {
    /// Every request is safe to repeat. With no call to make, it stays disconnected.
    async fn run(mut self, mut calls: Calls) {
        let (mut waiting, mut pause) = (VecDeque::new(), FIRST_PAUSE);
        loop {
            waiting.retain(|call: &Call| !call.caller.is_closed());
            if waiting.is_empty() {
                let Some(call) = calls.recv().await else { return };
                waiting.push_back(call);
            }
            let error = match self.connect().await {
                Err(error) => error,
                Ok(mut session) => {
                    let Err(error) = session.run(&mut waiting, &mut calls).await else { return };
                    pause = if session.has_had_reply { FIRST_PAUSE } else { pause };
                    session.into_unanswered().for_each(|call| waiting.push_front(call));
                    error
                }
            };
            let room = MAX_CALLS.saturating_sub(waiting.len());
            waiting.extend(std::iter::from_fn(|| calls.try_recv().ok()).take(room));
            self.give_up_on_some(&mut waiting, &error);
            eprintln!("{error}{}", if waiting.is_empty() { "" } else { "; retrying" });
            // The pause is random, so that a restarted server does not meet all its clients at
            // once.
            sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn give_up_on_some(&self, waiting: &mut VecDeque<Call>, error: &crate::Error) {
        let remedy = error.downcast_ref().map(ibcm::Error::remedy);
        let is_hopeless = matches!(remedy, Some(Remedy::FixProgram | Remedy::Stop));
        for mut call in std::mem::take(waiting) {
            if is_hopeless
                || call.failed_at.get_or_insert_with(Instant::now).elapsed() >= self.retry_for
            {
                _ = call.caller.send(Err(error.to_string().into()));
            } else {
                waiting.push_back(call);
            }
        }
    }

    /// Tries each name, starting with the last that worked, and looks it up afresh.
    async fn connect(&mut self) -> Result<Session> {
        let mut failures = Vec::new();
        for (index, name) in self.server.iter().enumerate() {
            match Session::connect(&self.stack, name, &self.options).await {
                Ok(session) => {
                    self.server.rotate_left(index);
                    return Ok(session);
                }
                Err(error) if error.remedy() == Remedy::Stop => return Err(error.into()),
                Err(error) => match error.rejection().map(|it| printable(&it.private_data)) {
                    Some(words) if !words.is_empty() => failures.push(format!("{error}: {words}")),
                    _ => failures.push(error.to_string()),
                },
            }
        }
        Err(failures.join("; ").into())
    }
}
