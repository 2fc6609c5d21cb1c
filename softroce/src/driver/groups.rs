//! The IP multicast groups that a device has joined, each with a socket of its own. The back end
//! joins a group when a queue pair is attached to it. The engine watches all the sockets through
//! one epoll descriptor.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ibcm_sys::Private;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use super::socket::Socket;

/// Groups that are read in one round. The kernel gives the others their turn in the next.
const AT_ONCE: usize = 8;

pub struct Groups {
    /// Readable while any of the sockets is.
    pub any: Arc<Private<OwnedFd>>,
    /// Each socket, and how many attachments need it.
    joined: Slab<(Socket, usize)>,
    receive_buffer: usize,
}

impl Groups {
    pub fn new(receive_buffer: usize) -> io::Result<Self> {
        let any = Arc::new(Private::open(|| epoll::create(CreateFlags::CLOEXEC))?);
        Ok(Self { any, joined: Slab::new(), receive_buffer })
    }

    pub fn join(&mut self, group: IpAddr, local: SocketAddr, interface: u32) -> io::Result<()> {
        if let Some(key) = self.find(group) {
            self.joined[key].1 += 1;
            return Ok(());
        }
        let socket = Socket::for_group(group, local, interface, self.receive_buffer)?;
        let key = EventData::new_u64(self.joined.vacant_key() as u64);
        epoll::add(&self.any, &socket, key, EventFlags::IN)?;
        self.joined.insert((socket, 1));
        Ok(())
    }

    pub fn leave(&mut self, group: IpAddr) {
        let Some(key) = self.find(group) else { return };
        self.joined[key].1 -= 1;
        if self.joined[key].1 == 0 {
            // Closing is not enough while a forked child has the descriptor too.
            let _ = epoll::delete(&self.any, self.joined.remove(key).0);
        }
    }

    /// The keys of some sockets that have datagrams.
    pub fn readable(&self) -> impl Iterator<Item = usize> + use<> {
        let (mut events, mut keys) = ([MaybeUninit::uninit(); AT_ONCE], [None; AT_ONCE]);
        if !self.joined.is_empty()
            && let Ok((ready, _)) = epoll::wait(&self.any, &mut events, Some(&Timespec::default()))
        {
            for (key, event) in keys.iter_mut().zip(ready) {
                *key = Some({ event.data }.u64() as usize);
            }
        }
        keys.into_iter().flatten()
    }

    pub fn socket(&self, key: usize) -> &Socket {
        &self.joined[key].0
    }

    fn find(&self, group: IpAddr) -> Option<usize> {
        self.joined.iter().find(|(_, (socket, _))| socket.local.ip() == group).map(|(key, _)| key)
    }
}
