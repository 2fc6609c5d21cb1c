//! A block server, and a client that reconnects: `cargo run --features tokio --example block`.
//!
//! A client lends a buffer, which the server reads or writes by RDMA. docs/servers.md explains it.

#![forbid(unsafe_code)]

mod bench;
mod client;
mod device;
mod exercise;
mod protocol;
mod server;
mod session;
#[cfg(test)]
mod tests;

use std::io::{Read, Write, stdin, stdout};
use std::net::Ipv6Addr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Parser, Subcommand};
use client::Client;
use exercise::Exercise;
use ibcm::tokio::Listener;
use ibcm::{Stack, Target};
use protocol::BLOCK;
use server::Limits;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T, E = Error> = std::result::Result<T, E>;

const LIMITS: Limits = Limits { clients: 1024, blocks: 256, transfers: 6 };

/// A block server and its client. With no command, a demo on a soft device.
#[derive(Parser)]
struct Arguments {
    /// The RDMA device, such as mlx5_0 or soft:192.0.2.1
    #[arg(long, env = "IBCM_DEVICE", value_name = "NAME", global = true)]
    device: Option<String>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serves on every address, present and future
    Serve {
        #[arg(default_value_t = 7471)]
        port: u16,
    },
    /// Stores up to 1 MiB of standard input as a block, filled up with zeros
    Put {
        #[command(flatten)]
        server: Server,
        number: u64,
    },
    /// Writes a block to standard output
    Get {
        #[command(flatten)]
        server: Server,
        number: u64,
    },
    /// Puts and gets in a loop, and fails on a wrong block
    Exercise {
        #[command(flatten)]
        server: Server,
        /// Stops after so many rounds
        #[arg(long, value_name = "N")]
        rounds: Option<u64>,
    },
    /// Prints the echoes a second, with 64 in flight between two soft devices
    Bench {
        /// Makes the same calls over TCP on loopback
        #[arg(long)]
        tcp: bool,
    },
}

#[derive(Args)]
struct Server {
    /// The server's names or addresses, with commas between
    #[arg(long = "server", value_name = "HOST:PORT", value_delimiter = ',', required = true)]
    names: Vec<Target>,
    /// How long to retry a request
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    retry_for: u64,
}

impl Server {
    async fn with_client(
        self,
        stack: Stack,
        work: impl AsyncFnOnce(&Client) -> Result<()>,
    ) -> Result<()> {
        let retry_for = Duration::from_secs(self.retry_for);
        let client = Client::new(stack, self.names, protocol::options(), retry_for);
        work(&client).await.and(client.close().await)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = run(Arguments::parse()).await.inspect_err(|error| eprintln!("block: {error}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn run(Arguments { device, command }: Arguments) -> Result<()> {
    let Some(command) = command else { return demo().await };
    let stack = || device.as_deref().map_or_else(Stack::open, Stack::on);
    match command {
        Command::Serve { port } => server::serve(listen(&stack()?, port).await?, LIMITS).await,
        Command::Bench { tcp } => {
            Ok(writeln!(stdout(), "{:.0}", bench::echoes_per_second(tcp).await?)?)
        }
        Command::Put { server, number } => {
            let mut block = Vec::new();
            if stdin().take(BLOCK as u64 + 1).read_to_end(&mut block)? > BLOCK {
                return Err("the input is longer than a block, which has 1 MiB".into());
            }
            block.resize(BLOCK, 0);
            server.with_client(stack()?, async |client| client.put(number, block).await).await
        }
        Command::Get { server, number } => {
            let get = async |client: &Client| {
                let block = client.get(number).await?.ok_or("that block has never been put")?;
                Ok(stdout().write_all(&block)?)
            };
            server.with_client(stack()?, get).await
        }
        Command::Exercise { server, rounds } => {
            let rounds = rounds.unwrap_or(u64::MAX);
            server.with_client(stack()?, async |client| exercise(client, rounds).await).await
        }
    }
}

async fn listen(stack: &Stack, port: u16) -> Result<Listener> {
    let everywhere = (Ipv6Addr::UNSPECIFIED, port);
    let listener =
        Listener::bind_with(stack, everywhere, &protocol::options().shared_domain(true)).await?;
    for address in listener.addresses().await? {
        eprintln!("listening on {address}");
    }
    Ok(listener)
}

async fn exercise(client: &Client, rounds: u64) -> Result<()> {
    let (start, mut exercise) = (Instant::now(), Exercise::default());
    for _ in 0..rounds {
        exercise.round(client).await?;
        let (seconds, Exercise { verified, refilled, .. }) =
            (start.elapsed().as_secs_f64(), &exercise);
        writeln!(stdout(), "{seconds:.1} s: {verified} verified, {refilled} refilled")?;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

async fn demo() -> Result<()> {
    let listener = listen(&Stack::on("soft")?, 0).await?;
    let names = vec![listener.addresses().await?[0].to_string().parse()?];
    tokio::spawn(server::serve(listener, LIMITS));
    let work = async |client: &Client| exercise(client, 3).await;
    Server { names, retry_for: 60 }.with_client(Stack::on("soft")?, work).await
}
