//! How many echoes a second one client gets, by RDMA on soft devices or over TCP on loopback.
//! The client has one thread, and the server another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm::Stack;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use zerocopy::{FromBytes, IntoBytes};

use crate::client::{Call, Calls, Client};
use crate::protocol::{self, MAX_CALLS, MESSAGE, Message};
use crate::{LIMITS, Result, listen, server};

const DURATION: Duration = Duration::from_secs(2);

pub async fn echoes_per_second(over_tcp: bool) -> Result<f64> {
    let client = Arc::new(if over_tcp { by_tcp().await? } else { by_rdma().await? });
    client.echo([0; 64]).await?;
    let (start, mut callers) = (Instant::now(), JoinSet::new());
    for caller in 0..MAX_CALLS as u8 {
        let client = client.clone();
        callers.spawn(async move {
            let mut count: u64 = 0;
            while !count.is_multiple_of(64) || start.elapsed() < DURATION {
                if client.echo([caller; 64]).await? != [caller; 64] {
                    return Err("an echo is wrong".into());
                }
                count += 1;
            }
            Result::<u64>::Ok(count)
        });
    }
    let total = callers.join_all().await.into_iter().sum::<Result<u64>>()?;
    Ok(total as f64 / start.elapsed().as_secs_f64())
}

fn on_own_thread(serve: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || runtime.block_on(serve));
    Ok(())
}

async fn by_rdma() -> Result<Client> {
    let (sender, address) = oneshot::channel();
    on_own_thread(async {
        let listener = listen(&Stack::on("soft")?, 0).await?;
        _ = sender.send(listener.addresses().await?[0]);
        server::serve(listener, LIMITS).await
    })?;
    let names = vec![address.await?.to_string().parse()?];
    Ok(Client::new(Stack::on("soft")?, names, protocol::options(), Duration::ZERO))
}

async fn by_tcp() -> Result<Client> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let near = TcpStream::connect(listener.local_addr()?).await?;
    let (far, _) = listener.accept()?;
    near.set_nodelay(true).and(far.set_nodelay(true)).and(far.set_nonblocking(true))?;
    on_own_thread(async {
        let (mut far, mut input, mut output) = (TcpStream::from_std(far)?, Vec::new(), Vec::new());
        while far.read_buf(&mut input).await? > 0 {
            take_messages(&mut input, |request| output.extend(request.as_bytes()));
            far.write_all(&output).await?;
            output.clear();
        }
        Ok(())
    })?;
    Ok(Client::spawn(|calls| async { _ = call_over_tcp(near, calls).await }))
}

/// As a session does, it sends all the calls that are waiting at once.
async fn call_over_tcp(mut stream: TcpStream, mut calls: Calls) -> Result<()> {
    let (mut unanswered, mut input, mut output) = (VecDeque::<Call>::new(), Vec::new(), Vec::new());
    loop {
        tokio::select! {
            Ok(1..) = stream.read_buf(&mut input) => take_messages(&mut input, |reply| {
                _ = unanswered.pop_front().map(|call| call.caller.send(Ok((reply, Vec::new()))));
            }),
            call = calls.recv() => {
                let first = call.ok_or("the client has gone")?;
                for call in [first].into_iter().chain(std::iter::from_fn(|| calls.try_recv().ok())) {
                    output.extend(call.request.as_bytes());
                    unanswered.push_back(call);
                }
                stream.write_all(&output).await?;
                output.clear();
            }
        }
    }
}

fn take_messages(input: &mut Vec<u8>, take: impl FnMut(Message)) {
    input.chunks_exact(MESSAGE).flat_map(Message::read_from_bytes).for_each(take);
    input.drain(..input.len() / MESSAGE * MESSAGE);
    input.reserve(MAX_CALLS * MESSAGE);
}
