//! The clients of one device, who share its completion queue, its receives and its buffers.

use std::collections::{HashMap, VecDeque};

use ibcm::datapath::{Batch, QueuePair, SharedReceiveQueue};
use ibcm::mad::Qpn;
use ibcm::tokio::{CompletionQueue, DropOnWorker, Event, QpTemplate, Request, register_pool};
use ibcm::{Address, Completion, Domain, Pool, QueueSizes, Result};
use tokio::sync::oneshot;
use zerocopy::{FromBytes, IntoBytes};

use crate::protocol::*;
use crate::server::{Limits, Store};

const RECEIVES: u32 = 1024;
/// The most events that are taken before the doorbells are rung.
const BURST: usize = 64;
/// The most buffers that one client has, so that a dead one does not stop all others.
const TRANSFERS_EACH: usize = 4;

pub enum Tag {
    Receive,
    Reply,
    /// The read of a put's block.
    Put(Box<Message>),
    /// The write of a get's block.
    Get,
}

pub struct Device {
    pub completions: CompletionQueue<Tag>,
    receives: DropOnWorker<SharedReceiveQueue<Tag>>,
    template: QpTemplate,
    sizes: QueueSizes,
    /// A block is stored only once all of it is in one of these, and is sent from a copy in one.
    buffers: Pool,
    blocks: u64,
    clients: HashMap<Qpn, Client>,
    /// The clients that have something to post, in the order of their turns.
    due: VecDeque<Qpn>,
}

struct Client {
    id: ClientId,
    address: Address,
    queue_pair: DropOnWorker<QueuePair<Tag>>,
    /// Dropping it ends the connection.
    _connection: oneshot::Sender<()>,
    requests: VecDeque<Message>,
    replies: VecDeque<Message>,
    transfers: usize,
    is_due: bool,
}

impl Device {
    pub async fn new(domain: &Domain, limits: Limits) -> Result<Self> {
        let mut completions = CompletionQueue::new(domain.device(), RECEIVES).await?;
        let (mut receives, template) = completions.shared_receive_queue(domain, RECEIVES).await?;
        let requests = register_pool(domain, RECEIVES as usize, MESSAGE).await?;
        while let Ok(buffer) = requests.take() {
            receives.post_recv(buffer, Tag::Receive)?;
        }
        // One completion queue must hold the sends of all clients, and rxe's has only 32,767
        // entries.
        let entries = domain.device().limits().completions.saturating_sub(4 * RECEIVES);
        let sends = (entries as usize / limits.clients.max(1)).clamp(2, 2 * MAX_CALLS);
        let sizes = QueueSizes::default().sends(sends as u32).inline_bytes(MESSAGE as u32);
        let buffers = register_pool(domain, limits.transfers, BLOCK).await?.without_clearing();
        let (blocks, clients, due) = (limits.blocks, HashMap::new(), VecDeque::new());
        Ok(Self { completions, receives, template, sizes, buffers, blocks, clients, due })
    }

    pub fn domain(&self) -> &Domain {
        self.buffers.domain()
    }

    pub fn clients(&self) -> usize {
        self.clients.len()
    }

    /// However the handshake or the connection ends, the completion queue tells of it.
    pub async fn accept(&mut self, request: Request, id: ClientId) -> Result<()> {
        let address = request.peer_address();
        let queue_pair = self.completions.add(self.template.create(&self.sizes).await?).await?;
        let pending = request.adopt(queue_pair.control()).await?;
        let (_connection, released) = oneshot::channel::<()>();
        tokio::spawn(async move {
            let _connection = pending.accept().await;
            _ = released.await;
        });
        let (requests, replies, transfers, is_due) = Default::default();
        let client =
            Client { id, address, queue_pair, _connection, requests, replies, transfers, is_due };
        self.clients.insert(client.queue_pair.number(), client);
        Ok(())
    }

    pub fn release_earlier(&mut self, id: &ClientId) {
        if let Some((&qpn, _)) = self.clients.iter().find(|(_, client)| client.id == *id) {
            self.release(qpn, "it has connected again");
        }
    }

    /// Its requests come back flushed, with their buffers. Nothing else is taken from it.
    fn release(&mut self, qpn: Qpn, reason: &str) {
        if let Some(client) = self.clients.remove(&qpn) {
            eprintln!("released {}: {reason}", client.address);
        }
    }

    /// Acts on an event and on those that are ready after it. Then each client's work goes with
    /// one doorbell.
    pub fn serve(&mut self, first: Event<Tag>, store: &mut Store) -> Result<()> {
        self.act(first, store)?;
        for _ in 0..BURST {
            let Some(event) = self.completions.try_next() else { break };
            self.act(event, store)?;
        }
        let mut served = Vec::new();
        for qpn in std::mem::take(&mut self.due) {
            let Some(client) = self.clients.get_mut(&qpn) else { continue };
            let before = client.transfers;
            match client.post(&self.buffers, store, self.blocks) {
                Err(error) => self.release(qpn, &error.to_string()),
                Ok(()) if client.requests.is_empty() && client.replies.is_empty() => {
                    client.is_due = false
                }
                // It has had buffers, and so goes behind those who are still waiting for one.
                Ok(()) if client.transfers > before => served.push(qpn),
                Ok(()) => self.due.push_back(qpn),
            }
        }
        self.due.extend(served);
        Ok(())
    }

    fn act(&mut self, event: Event<Tag>, store: &mut Store) -> Result<()> {
        let mut done = match event {
            Event::Completed(done) => done,
            Event::Ended(end) => {
                self.release(end.qpn, &end.cause.map_or("it has left".into(), |it| it.to_string()));
                return Ok(());
            }
        };
        // After a failure, the connection's end follows.
        if let Some(client) = self.clients.get_mut(&done.qpn).filter(|_| done.status.is_ok()) {
            match client.absorb(&done, store) {
                Ok(()) if std::mem::replace(&mut client.is_due, true) => {}
                Ok(()) => self.due.push_back(done.qpn),
                Err(reason) => self.release(done.qpn, reason),
            }
        }
        if let (Some(buffer), Tag::Receive) = (done.take_buffer(), done.tag) {
            self.receives.post_recv(buffer, Tag::Receive)?;
        }
        Ok(())
    }
}

impl Client {
    fn absorb(&mut self, done: &Completion<Tag>, store: &mut Store) -> Result<(), &'static str> {
        let bytes = done.buffers.first().map_or(&[][..], |buffer| buffer);
        match &done.tag {
            Tag::Receive if self.requests.len() + self.replies.len() >= MAX_CALLS => {
                return Err("it has too many requests unanswered");
            }
            Tag::Receive => {
                let request =
                    Message::read_from_bytes(bytes).or(Err("its request is cut short"))?;
                self.requests.push_back(request);
            }
            Tag::Put(request) => {
                store.insert(request.block.get(), bytes.into());
                self.replies.push_back(Message { status: DONE, ..**request });
                self.transfers -= 1;
            }
            Tag::Get => self.transfers -= 1,
            Tag::Reply => {}
        }
        Ok(())
    }

    /// Posts as much as there is room for.
    fn post(&mut self, buffers: &Pool, store: &Store, blocks: u64) -> Result<()> {
        let mut batch = self.queue_pair.batch();
        while batch.room() > 0
            && let Some(message) = self.replies.pop_front()
        {
            reply(&mut batch, message)?;
        }
        while let Some(&request) = self.requests.front().filter(|_| batch.room() >= 2) {
            let take = || buffers.take().ok().filter(|_| self.transfers < TRANSFERS_EACH);
            let answer = |status| Message { status, ..request };
            match (request.operation, request.block.get()) {
                (ECHO, _) => reply(&mut batch, answer(DONE))?,
                (PUT | GET, block) if block >= blocks => reply(&mut batch, answer(NO_SUCH_BLOCK))?,
                (GET, block) if !store.contains_key(&block) => reply(&mut batch, answer(MISSING))?,
                (GET, block) => {
                    let Some(mut buffer) = take() else { break };
                    buffer.fill_from(&store[&block])?;
                    batch.write(buffer, request.lent(), Tag::Get)?;
                    // The reply arrives after the write, and so cannot invalidate the key too soon.
                    reply(&mut batch, answer(DONE))?;
                    self.transfers += 1;
                }
                (PUT, _) => {
                    let Some(buffer) = take() else { break };
                    batch.read(buffer, request.lent(), Tag::Put(request.into()))?;
                    self.transfers += 1;
                }
                _ => reply(&mut batch, answer(NO_SUCH_OPERATION))?,
            }
            self.requests.pop_front();
        }
        Ok(batch.submit()?)
    }
}

fn reply(batch: &mut Batch<'_, Tag>, message: Message) -> Result<()> {
    match message.invalidate {
        0 => _ = batch.send_inline(message.as_bytes(), Tag::Reply)?,
        _ => {
            _ = batch.send_inline_and_invalidate(
                message.as_bytes(),
                message.key.get(),
                Tag::Reply,
            )?
        }
    }
    Ok(())
}
