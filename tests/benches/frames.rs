//! Measures how many length-delimited frames a second are echoed over the tokio stream on soft
//! devices, or over TCP on loopback. The client has one thread, and the server another.
//!
//! The arguments are `ibcm` or `tcp`, the size of a frame, the number in flight, and when to flush:
//! - `each` flushes after every frame.
//! - `unawaited` also flushes after every frame, but with `set_flush_waits(false)`.
//! - `idle` flushes only when there is nothing more to send.

use std::error::Error;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use ibcm::tokio::{Listener, Stream};
use ibcm::{Options, Stack};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::codec::{Framed, FramedRead, FramedWrite, LengthDelimitedCodec};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const DURATION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Load {
    size: usize,
    in_flight: usize,
    flushes_each: bool,
}

fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}

async fn echo(stream: impl AsyncRead + AsyncWrite + Unpin, load: Load) -> Result<()> {
    let mut frames = Framed::new(stream, LengthDelimitedCodec::new());
    if !load.flushes_each {
        let (sink, source) = frames.split();
        return Ok(source.map(|frame| frame.map(BytesMut::freeze)).forward(sink).await?);
    }
    while let Some(frame) = frames.next().await {
        frames.send(frame?.freeze()).await?;
    }
    Ok(())
}

/// Keeps `load.in_flight` frames in flight, and returns the number of echoes a second.
async fn ask(
    (reader, writer): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
    load: Load,
) -> Result<f64> {
    let mut source = FramedRead::new(reader, LengthDelimitedCodec::new());
    let mut sink = FramedWrite::new(writer, LengthDelimitedCodec::new());
    let frame: Bytes = (0..load.size).map(|at| (at % 251) as u8).collect();
    let room = Semaphore::new(load.in_flight);
    let send = async {
        loop {
            room.acquire().await?.forget();
            sink.feed(frame.clone()).await?;
            if load.flushes_each || room.available_permits() == 0 {
                SinkExt::<Bytes>::flush(&mut sink).await?;
            }
        }
    };
    let receive = async {
        let (start, mut count): (Instant, usize) = (Instant::now(), 0);
        while !count.is_multiple_of(load.in_flight) || start.elapsed() < DURATION {
            let echoed = source.next().await.ok_or("the stream has ended")??;
            // Only every 63rd frame is compared, since comparing large frames would dominate the
            // time.
            if echoed.len() != frame.len() || count.is_multiple_of(63) && echoed != frame {
                return Err("an echo is wrong".into());
            }
            room.add_permits(1);
            count += 1;
        }
        Ok(count as f64 / start.elapsed().as_secs_f64())
    };
    tokio::select! {
        biased;
        rate = receive => rate,
        failure = send => failure,
    }
}

async fn by_ibcm(load: Load, flush_waits: bool) -> Result<f64> {
    let (sender, address) = oneshot::channel();
    std::thread::spawn(move || {
        block_on(async {
            let listener = Listener::bind(&Stack::on("soft")?, "0.0.0.0:0").await?;
            _ = sender.send(listener.addresses().await?[0]);
            let mut stream = listener.accept_stream().await?;
            stream.set_flush_waits(flush_waits);
            echo(stream, load).await
        })
    });
    let mut stream = Stream::connect(&Stack::on("soft")?, address.await?, &Options::new()).await?;
    stream.set_flush_waits(flush_waits);
    ask(stream.into_split(), load).await
}

async fn by_tcp(load: Load) -> Result<f64> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let near = TcpStream::connect(listener.local_addr()?).await?;
    let (far, _) = listener.accept()?;
    near.set_nodelay(true).and(far.set_nodelay(true)).and(far.set_nonblocking(true))?;
    std::thread::spawn(move || block_on(async { echo(TcpStream::from_std(far)?, load).await }));
    ask(near.into_split(), load).await
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let [transport, size, in_flight, flush] = &arguments[..] else {
        return Err("usage: frames ibcm|tcp SIZE IN_FLIGHT each|unawaited|idle".into());
    };
    let load =
        Load { size: size.parse()?, in_flight: in_flight.parse()?, flushes_each: flush != "idle" };
    let rate = if transport == "tcp" {
        block_on(by_tcp(load))
    } else {
        block_on(by_ibcm(load, flush != "unawaited"))
    };
    println!("{:.0}", rate?);
    Ok(())
}
