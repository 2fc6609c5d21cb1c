//! A connection with queues and buffers of its own, between the two sides of a duet.

use ibcm::datapath::{Kind, WcStatus};
use ibcm::{
    Access, Buffer, Completion, Connection, Exposed, Loan, Pool, QueueSizes, Queues, Remote,
};
use ibcm_tests::{TIMEOUT, options};

use crate::harness::Side;

/// The size of each buffer: several packets.
pub const SIZE: usize = 4096;

pub struct Link {
    pub connection: Connection<Queues<()>>,
    pub pool: Pool,
}

impl Link {
    pub fn accept(side: &Side) -> Self {
        let request = side.listen(&options()).next_request_timeout(TIMEOUT).unwrap();
        Self::new(request.prepare(&QueueSizes::default().loans(2)).unwrap().accept().unwrap())
    }

    pub fn connect(side: &Side) -> Self {
        let route = side.stack.route(side.server(), &options()).unwrap();
        Self::new(route.prepare(&QueueSizes::default()).unwrap().connect().unwrap())
    }

    fn new(connection: Connection<Queues<()>>) -> Self {
        Self { pool: connection.domain().pool(4, SIZE).unwrap(), connection }
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take().unwrap();
        buffer.fill_from(bytes).unwrap();
        buffer
    }

    #[track_caller]
    pub fn next(&mut self, kind: Kind) -> Completion<()> {
        let done = self.connection.next_completion(TIMEOUT).unwrap();
        assert_eq!(done.kind, kind, "{done:?}");
        done
    }

    #[track_caller]
    pub fn succeed(&mut self, kind: Kind) -> Completion<()> {
        let done = self.next(kind);
        assert_eq!(done.status, Ok(()), "{done:?}");
        done
    }

    pub fn post_recv(&mut self) {
        self.connection.post_recv(self.pool.take().unwrap(), ()).unwrap();
    }

    pub fn lend(&mut self, bytes: &[u8], access: Access) -> Loan {
        let buffer = self.buffer(bytes);
        let loan = self.connection.batch().lend(buffer, access, ()).unwrap();
        // A bind has no completion of its own, but is over before a later request is.
        self.connection.batch().write((), Remote::default(), ()).unwrap();
        self.succeed(Kind::Write);
        loan
    }

    pub fn write(&mut self, to: Remote, bytes: &[u8]) -> Result<(), WcStatus> {
        let buffer = self.buffer(bytes);
        self.connection.batch().write(buffer, to, ()).unwrap();
        self.next(Kind::Write).status
    }

    pub fn read(&mut self, from: Remote) -> Result<Vec<u8>, WcStatus> {
        let buffer = self.buffer(&vec![0; from.length() as usize]);
        self.connection.batch().read(buffer, from, ()).unwrap();
        let done = self.next(Kind::Read);
        done.status.map(|()| done.buffers[0].to_vec())
    }

    pub fn fetch_add(&mut self, at: Remote, addend: u64) -> Result<u64, WcStatus> {
        self.connection.batch().fetch_add(self.pool.take().unwrap(), at, addend, ()).unwrap();
        let done = self.next(Kind::Atomic);
        done.status.map(|()| done.fetched().unwrap())
    }

    pub fn send_and_invalidate(&mut self, key: u32, bytes: &[u8]) -> Result<(), WcStatus> {
        let buffer = self.buffer(bytes);
        self.connection.batch().send_and_invalidate(buffer, key, ()).unwrap();
        self.next(Kind::Send).status
    }
}

pub fn contents(memory: &Exposed) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read_at(0, &mut bytes).unwrap();
    bytes
}
