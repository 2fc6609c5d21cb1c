//! A task owns the connection and makes one call at a time. So a caller that is cancelled leaves no
//! reply behind for the next, and a connection that dies while idle lets go of its device at once.

use std::time::Duration;

use ibcm::tokio::Connection;
use ibcm::{Options, Stack, Target};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::Result;
use crate::protocol::{ClientId, GREETING, Reply, Request, printable};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Keepalive checks the server's device, which goes on answering while the program hangs.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// The reply, and the value if it found one.
type Answer = (Reply, Vec<u8>);
type Call = (Vec<u8>, oneshot::Sender<Result<Answer>>);

pub struct Client {
    calls: mpsc::Sender<Call>,
    task: JoinHandle<()>,
}

impl Client {
    /// `server` has the names or addresses of one server. A call is retried for `retry_for`.
    pub fn new(stack: Stack, server: Vec<Target>, options: Options, retry_for: Duration) -> Self {
        let options = options.private_data(&[GREETING, &rand::random::<ClientId>()].concat());
        let (calls, queue) = mpsc::channel(1);
        let line = Line { stack, server, options, retry_for, connection: None };
        Self { calls, task: tokio::spawn(line.run(queue)) }
    }

    /// If it fails or is cancelled, the value may have been stored or not.
    pub async fn put(&self, key: &[u8], value: &[u8]) -> Result<()> {
        match self.call(Request::Put { key, value }).await? {
            (Reply::Stored, _) => Ok(()),
            (other, _) => Err(unwanted(other)),
        }
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.call(Request::Get { key }).await? {
            (Reply::Found(_), value) => Ok(Some(value)),
            (Reply::Missing, _) => Ok(None),
            (other, _) => Err(unwanted(other)),
        }
    }

    /// Tells the server, which otherwise learns of our exit by its keepalive.
    pub async fn close(self) -> Result<()> {
        drop(self.calls);
        Ok(self.task.await?)
    }

    async fn call(&self, request: Request<'_>) -> Result<Answer> {
        let (sender, answer) = oneshot::channel();
        self.calls.send((request.encode()?, sender)).await?;
        answer.await?
    }
}

fn unwanted(reply: Reply) -> crate::Error {
    match reply {
        Reply::Refused(reason) => format!("the server refused: {reason}").into(),
        other => format!("the server's reply does not fit the request: {other:?}").into(),
    }
}

struct Line {
    stack: Stack,
    server: Vec<Target>,
    options: Options,
    retry_for: Duration,
    connection: Option<Connection>,
}

impl Line {
    async fn run(mut self, mut queue: mpsc::Receiver<Call>) {
        loop {
            tokio::select! {
                call = queue.recv() => {
                    let Some((request, mut caller)) = call else { break };
                    tokio::select! {
                        answer = self.call(&request) => drop(caller.send(answer)),
                        () = caller.closed() => {}
                    }
                }
                Some(cause) = async { Some(self.connection.as_ref()?.closed().await) } => {
                    eprintln!("{cause}");
                    self.connection = None;
                }
            }
        }
        if let Some(connection) = self.connection {
            connection.close().await.unwrap_or_else(|error| eprintln!("{error}"));
        }
    }

    /// Both kinds of request are safe to repeat.
    async fn call(&mut self, request: &[u8]) -> Result<Answer> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            match self.attempt(request).await {
                Err(error) if start.elapsed() < self.retry_for => eprintln!("{error}; retrying"),
                outcome => return outcome,
            }
            // At random, so that a restarted server does not meet all its clients at once.
            sleep(pause.mul_f64(rand::random_range(0.5..1.0))).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Keeps the connection only if the exchange is complete.
    async fn attempt(&mut self, request: &[u8]) -> Result<Answer> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let answer = timeout(REPLY_TIMEOUT, exchange(&connection, request)).await;
        let answer = answer.map_err(|_| "the server does not reply")??;
        self.connection = Some(connection);
        Ok(answer)
    }

    /// Tries each name, starting with the last that worked, and looks it up afresh.
    async fn connect(&mut self) -> Result<Connection> {
        let mut failures = Vec::new();
        for (index, name) in self.server.iter().enumerate() {
            match Connection::connect_with(&self.stack, name, &self.options).await {
                Ok(connection) => {
                    eprintln!("connected to {}", connection.peer_address());
                    self.server.rotate_left(index);
                    return Ok(connection);
                }
                Err(error) => match error.rejection().map(|it| printable(&it.private_data)) {
                    Some(words) if !words.is_empty() => failures.push(format!("{error}: {words}")),
                    _ => failures.push(error.to_string()),
                },
            }
        }
        Err(failures.join("; ").into())
    }
}

async fn exchange(connection: &Connection, request: &[u8]) -> Result<Answer> {
    connection.send(request).await?;
    let reply = connection.recv().await?.ok_or("the server has disconnected")?;
    let reply = Reply::decode(&reply).ok_or("the server's reply is malformed")?;
    let mut value = Vec::new();
    if let Reply::Found(at) = reply {
        value.resize(at.length() as usize, 0);
        connection.read(at, &mut value).await?;
    }
    Ok((reply, value))
}
