//! One connection of a client: its calls under way, and the buffers that it lends for them.

use std::collections::VecDeque;
use std::time::Duration;

use ibcm::tokio::{Connection, Queues, Route, register_pool};
use ibcm::{Access, Buffer, Completion, Loan, Options, QueueSizes, Stack, Target};
use tokio::time::{Instant, interval_at};
use zerocopy::{FromBytes, IntoBytes};

use crate::Result;
use crate::client::{Call, Calls};
use crate::protocol::*;

/// Keepalive checks the server's device, which goes on answering while the program hangs.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// A call takes one send for its request, and one each to begin and to revoke its loan.
const SENDS: usize = 3 * MAX_CALLS;

/// After this many replies their callers run, so that the server has work while we take the rest.
const GROUP: usize = MAX_CALLS / 2;

enum Tag {
    Request,
    Reply,
    /// The loan of the call in this slot.
    Loan(usize),
}

/// A call keeps its slot until it has its reply and its buffer, even if its caller has gone.
struct Slot {
    call: Call,
    loan: Option<Loan>,
    reply: Option<Message>,
}

pub struct Session {
    connection: Connection<Queues<Tag>>,
    slots: Vec<Option<Slot>>,
    free_slots: Vec<usize>,
    spare_blocks: Vec<Buffer>,
    blocks: usize,
    max_blocks: usize,
    pub has_had_reply: bool,
}

impl Session {
    pub async fn connect(stack: &Stack, server: &Target, options: &Options) -> ibcm::Result<Self> {
        let route = Route::resolve(stack, server, options).await?;
        let replies = register_pool(route.domain(), MAX_CALLS, MESSAGE).await?;
        let sizes = QueueSizes::default().sends(SENDS as u32).inline_bytes(MESSAGE as u32);
        let sizes = sizes.receives(MAX_CALLS as u32).loans(MAX_CALLS as u32);
        let mut pending = route.prepare(&sizes).await?;
        while let Ok(buffer) = replies.take() {
            pending.post_recv(buffer, Tag::Reply)?;
        }
        Ok(Self {
            connection: pending.connect().await?,
            slots: (0..MAX_CALLS).map(|_| None).collect(),
            free_slots: (0..MAX_CALLS).collect(),
            spare_blocks: Vec::new(),
            blocks: 0,
            max_blocks: MAX_CALLS,
            has_had_reply: false,
        })
    }

    /// Makes calls until there will be no more, or the connection fails. It watches that while it
    /// is idle too, and so lets go of a removed device.
    pub async fn run(&mut self, waiting: &mut VecDeque<Call>, calls: &mut Calls) -> Result<()> {
        let mut check = interval_at(Instant::now() + REPLY_TIMEOUT, REPLY_TIMEOUT);
        let mut is_stalled = false;
        loop {
            self.send(waiting).await?;
            tokio::select! {
                biased;
                call = calls.recv(), if waiting.is_empty() => {
                    let Some(call) = call else { break };
                    waiting.push_back(call);
                    waiting.extend(std::iter::from_fn(|| calls.try_recv().ok()).take(MAX_CALLS));
                }
                done = self.connection.next_completion() => {
                    let (mut next, mut replies) = (Some(done?), 0);
                    while let Some(done) = next {
                        replies += usize::from(matches!(done.tag, Tag::Reply));
                        self.absorb(done)?;
                        next = (replies < GROUP).then(|| self.connection.poll().next()).flatten();
                    }
                    is_stalled &= replies == 0;
                    if replies == GROUP {
                        tokio::task::yield_now().await;
                    }
                }
                _ = check.tick() => {
                    if std::mem::replace(&mut is_stalled, self.free_slots.len() < MAX_CALLS) {
                        return Err("the server does not reply".into());
                    }
                }
            }
        }
        self.connection.close().await.unwrap_or_else(|error| eprintln!("{error}"));
        Ok(())
    }

    /// Ends the connection, and with it every loan.
    pub fn into_unanswered(self) -> impl Iterator<Item = Call> {
        self.slots.into_iter().flatten().map(|slot| slot.call)
    }

    /// Gets a buffer for each of the next puts and gets. If no more memory can be locked, they take
    /// turns with those that it has.
    async fn register_blocks(&mut self, waiting: &VecDeque<Call>) -> Result<()> {
        let next = waiting.iter().take(self.free_slots.len());
        let needed = next.filter(|call| call.request.operation != ECHO).count();
        while self.spare_blocks.len() < needed && self.blocks < self.max_blocks {
            match register_pool(self.connection.domain(), 1, BLOCK).await {
                Ok(pool) => {
                    self.spare_blocks.push(pool.take()?);
                    self.blocks += 1;
                }
                Err(_) if self.blocks > 0 => self.max_blocks = self.blocks,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Sends the waiting calls that there are slots for, with one doorbell.
    async fn send(&mut self, waiting: &mut VecDeque<Call>) -> Result<()> {
        self.register_blocks(waiting).await?;
        let mut batch = self.connection.batch();
        // Each loan that is out may still need a send to revoke it.
        while batch.room() >= 2 + MAX_CALLS
            && let Some(&index) = self.free_slots.last()
            && waiting
                .front()
                .is_some_and(|it| it.request.operation == ECHO || !self.spare_blocks.is_empty())
            && let Some(call) = waiting.pop_front()
        {
            self.free_slots.pop();
            let mut request = call.request;
            let slot = self.slots[index].insert(Slot { call, loan: None, reply: None });
            request.call.set(index as u64);
            if request.operation != ECHO {
                let mut buffer = self.spare_blocks.pop().expect("that was checked");
                let is_put = request.operation == PUT;
                if is_put {
                    buffer.copy_from_slice(&slot.call.block);
                }
                let access = if is_put { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
                let loan =
                    batch.lend(buffer, access, Tag::Loan(index)).map_err(ibcm::Error::from)?;
                request.address.set(loan.remote().address());
                request.key.set(loan.remote().key());
                (request.invalidate, slot.loan) = (loan.peer_can_invalidate().into(), Some(loan));
            }
            batch.send_inline(request.as_bytes(), Tag::Request).map_err(ibcm::Error::from)?;
        }
        Ok(batch.submit().map_err(ibcm::Error::from)?)
    }

    fn absorb(&mut self, mut done: Completion<Tag>) -> Result<()> {
        // After a failure, `next_completion` gives the first cause.
        let Some(buffer) = done.take_buffer().filter(|_| done.status.is_ok()) else {
            return Ok(());
        };
        match done.tag {
            Tag::Request => Ok(()),
            Tag::Reply => {
                let reply = Message::read_from_bytes(&buffer).or(Err("a reply is cut short"))?;
                self.connection.post_recv(buffer, Tag::Reply).map_err(ibcm::Error::from)?;
                self.take_reply(reply, done.invalidated)
            }
            Tag::Loan(index) => {
                let outcome = self.finish(index, &buffer);
                self.spare_blocks.push(buffer);
                outcome
            }
        }
    }

    fn take_reply(&mut self, reply: Message, invalidated: Option<u32>) -> Result<()> {
        let index = reply.call.get() as usize;
        let slot = self.slots.get_mut(index).and_then(Option::as_mut);
        let slot = slot.filter(|slot| slot.reply.is_none()).ok_or("a reply fits no request")?;
        (slot.reply, self.has_had_reply) = (Some(reply), true);
        match slot.loan {
            None => self.finish(index, &[]),
            // The loan's own completion follows.
            Some(loan) if invalidated == Some(loan.remote().key()) => Ok(()),
            Some(loan) if loan.peer_can_invalidate() => Err("a reply leaves its loan open".into()),
            Some(loan) => Ok(self.connection.batch().revoke(loan)?),
        }
    }

    /// The server can no longer reach `block`.
    fn finish(&mut self, index: usize, block: &[u8]) -> Result<()> {
        let slot = self.slots[index].take_if(|slot| slot.reply.is_some());
        let Some(Slot { call, reply: Some(reply), .. }) = slot else {
            return Err("the server has ended a loan before its reply".into());
        };
        let is_found = call.request.operation == GET && reply.status == DONE;
        _ = call.caller.send(Ok((reply, if is_found { block.to_vec() } else { Vec::new() })));
        self.free_slots.push(index);
        Ok(())
    }
}
