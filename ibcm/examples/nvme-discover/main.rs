//! Prints an NVMe-oF target's discovery log: `cargo run --example nvme-discover -- HOST[:PORT]`.
//!
//! Each command's data is lent to the target, and comes back once its key is invalidated.

#![forbid(unsafe_code)]

mod nvme;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use ibcm::{Access, Buffer, Connection, Options, Pool, QueueSizes, Queues, RejectReason, Stack};
use ibcm::{Target, ToAddresses};
use nvme::{Command, Entry, LogHeader, Response};
use zerocopy::IntoBytes;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TIMEOUT: Duration = Duration::from_secs(15);
const PAGE: usize = 4096;

/// Prints an NVMe-oF target's discovery log.
#[derive(Parser)]
struct Arguments {
    /// The target; its port is 4420 by default
    #[arg(value_name = "HOST[:PORT]")]
    target: String,
    /// The RDMA device, such as mlx5_0 or soft:192.0.2.1
    #[arg(long, env = "IBCM_DEVICE", value_name = "NAME")]
    device: Option<String>,
    /// Entries in the admin queue
    #[arg(long, default_value_t = 32, value_name = "N", value_parser = clap::value_parser!(u16).range(2..))]
    queue_size: u16,
}

fn main() -> ExitCode {
    let outcome = discover(&Arguments::parse());
    let outcome = outcome.inspect_err(|error| eprintln!("nvme-discover: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn discover(Arguments { target, device, queue_size }: &Arguments) -> Result<()> {
    let stack = device.as_deref().map_or_else(Stack::open, Stack::on)?;
    let addresses = match target.parse::<Target>() {
        Ok(target) => target.to_addresses(&stack)?,
        Err(_) => (target.trim_matches(['[', ']']), nvme::PORT).to_addresses(&stack)?,
    };
    let mut admin = AdminQueue::connect(&stack, &addresses[..], *queue_size)?;
    admin.enable()?;
    let (generation, entries) = admin.read_log()?;

    println!("Discovery log: {} records, generation {generation}", entries.len());
    for (number, entry) in entries.iter().enumerate() {
        println!("===== Entry {number} =====\n{entry}");
    }
    println!("The target invalidated {} of {} keys", admin.invalidated, admin.lent);
    Ok(admin.connection.close()?)
}

enum Tag {
    Command,
    Response,
    Data,
}

/// A discovery controller's one queue, with one command at a time.
struct AdminQueue {
    connection: Connection<Queues<Tag>>,
    /// For a command, its response and its data.
    pool: Pool,
    lent: usize,
    invalidated: usize,
}

impl AdminQueue {
    fn connect(stack: &Stack, target: impl ToAddresses, size: u16) -> Result<Self> {
        let route = stack.route(target, &Options::new())?;
        let pool = route.domain().pool(3, PAGE)?;
        let pending = route.prepare(&QueueSizes::default().loans(1))?;
        let connection = pending.private_data(&nvme::request(size)).connect().map_err(|error| {
            match error.rejection().filter(|refusal| refusal.reason == RejectReason::Consumer) {
                Some(refusal) => format!("{error}: {}", nvme::refusal(&refusal.private_data)),
                None => error.to_string(),
            }
        })?;
        let mut admin = Self { connection, pool, lent: 0, invalidated: 0 };
        let mut names = admin.pool.take()?;
        names.fill_from(&nvme::connect_data(rand::random()))?;
        admin.execute(Command::connect(size), Some((names, Access::REMOTE_READ)))?;
        Ok(admin)
    }

    /// Gives the command's result, and its data back.
    fn execute(
        &mut self,
        mut command: Command,
        data: Option<(Buffer, Access)>,
    ) -> Result<(u64, Option<Buffer>)> {
        self.connection.post_recv(self.pool.take()?, Tag::Response)?;
        let mut batch = self.connection.batch();
        let loan = data.map(|(data, access)| batch.lend(data, access, Tag::Data)).transpose()?;
        if let Some(loan) = loan {
            command.point_at(loan.remote(), loan.peer_can_invalidate());
            self.lent += 1;
        }
        let mut capsule = self.pool.take()?;
        capsule.fill_from(command.as_bytes())?;
        batch.send(capsule, Tag::Command)?;
        batch.submit()?;

        let (mut result, mut data) = (0, None);
        // The command, the response and the loan complete once each.
        for _ in 0..2 + loan.iter().len() {
            let mut done = self.connection.next_completion(TIMEOUT)?;
            done.status?;
            match done.tag {
                Tag::Command => {}
                Tag::Data => data = done.take_buffer(),
                Tag::Response => {
                    result = Response::result_of(&command, &done.buffers[0])?;
                    match loan {
                        Some(loan) if done.invalidated == Some(loan.remote().key()) => {
                            self.invalidated += 1;
                        }
                        Some(loan) => self.connection.batch().revoke(loan)?,
                        None => {}
                    }
                }
            }
        }
        Ok((result, data))
    }

    fn enable(&mut self) -> Result<()> {
        self.execute(Command::enable(), None)?;
        let start = Instant::now();
        while self.execute(Command::get_status(), None)?.0 & nvme::READY == 0 {
            if start.elapsed() > TIMEOUT {
                return Err("the controller does not become ready".into());
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Gives the log's generation and entries, starting again if it changes meanwhile.
    fn read_log(&mut self) -> Result<(u64, Vec<Entry>)> {
        for _ in 0..10 {
            let header = LogHeader::parse(&self.read(0, nvme::RECORD)?)?;
            let (mut entries, end) = (Vec::new(), header.log_length()?);
            for offset in (nvme::RECORD..end).step_by(PAGE) {
                entries.extend(Entry::parse_all(&self.read(offset, PAGE.min(end - offset))?));
            }
            if LogHeader::parse(&self.read(0, nvme::RECORD)?)? == header {
                return Ok((header.generation.get(), entries));
            }
        }
        Err("the discovery log keeps changing".into())
    }

    fn read(&mut self, offset: usize, length: usize) -> Result<Buffer> {
        let mut page = self.pool.take()?;
        page.set_len(length)?;
        let command = Command::get_log(offset, length);
        let (_, page) = self.execute(command, Some((page, Access::REMOTE_WRITE)))?;
        Ok(page.expect("every loan comes back"))
    }
}
