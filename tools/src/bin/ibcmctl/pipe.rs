//! `listen` and `connect`: copy standard input to the peer, and the peer's data to standard output,
//! as netcat does. They use the library's `Stream`, with one thread for each direction.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;

use ibcm::{Options, Stream, Target};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde_json::json;

use crate::tuning::ConnectionOptions;
use crate::{Context, Failure, Result};

const COPY_SIZE: usize = 128 * 1024;

pub fn listen(context: &Context, address: &Target, tuning: &ConnectionOptions) -> Result<()> {
    let stream = context.listen(address, &tuning.over(Options::new()))?.accept_stream()?;
    transfer(context, stream)
}

pub fn connect(context: &Context, peer: &Target, tuning: &ConnectionOptions) -> Result<()> {
    transfer(context, context.open()?.connect_stream(peer, &tuning.over(Options::new()))?)
}

struct Pipe {
    stream: Stream,
    bar: ProgressBar,
    sent: AtomicU64,
    received: AtomicU64,
}

fn transfer(context: &Context, stream: Stream) -> Result<()> {
    // These files are unbuffered, so the peer learns that we have read everything only after we
    // have written it out.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let typing = input.is_terminal() && output.is_terminal();
    let bar = if context.wants_json() || typing { ProgressBar::hidden() } else { bar_for(&input) };
    let output = Output { bar: output.is_terminal().then(|| bar.clone()), output };
    let pipe = Arc::new(Pipe { stream, bar, sent: 0.into(), received: 0.into() });

    // One thread may be blocked on a pipe when the other fails, so neither is joined.
    let (report, reports) = mpsc::channel();
    let (sender, receiver, sent) = (pipe.clone(), pipe.clone(), report.clone());
    let started = thread::Builder::new()
        .spawn(move || sent.send(sender.send(input)))
        .and_then(|_| thread::Builder::new().spawn(move || report.send(receiver.receive(output))));
    let outcome =
        started.map_err(Failure::from).and_then(|_| reports.iter().take(2).collect::<Result<()>>());
    pipe.bar.finish_and_clear();
    if outcome.is_err() {
        pipe.stream.abort();
        return outcome;
    }

    // The peer has read everything and may have left, so an error here does not matter.
    let _ = pipe.stream.close();
    let (sent, received) = (pipe.sent.load(Relaxed), pipe.received.load(Relaxed));
    if context.wants_json() || io::stderr().is_terminal() {
        let peer = pipe.stream.peer_address().to_string();
        context.notice(
            format!("{peer}: {sent} bytes sent, {received} received"),
            json!({ "peer": peer, "bytes_sent": sent, "bytes_received": received }),
        );
    }
    Ok(())
}

/// Makes a progress bar if the input is a file, and otherwise a spinner. Either shows only on a
/// terminal.
fn bar_for(mut input: &File) -> ProgressBar {
    let length = input.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
    let left = length.map(|length| length.saturating_sub(input.stream_position().unwrap_or(0)));
    let (bar, template) = match left.filter(|&left| left > 0) {
        Some(left) => (ProgressBar::new(left), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("both templates are valid"))
}

/// Standard output. On a terminal, the first write removes the progress bar, which would otherwise
/// overwrite the text.
struct Output {
    output: File,
    bar: Option<ProgressBar>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl Pipe {
    fn send(&self, input: File) -> Result<()> {
        let unreadable = |cause| Failure::Terminal("read standard input", cause);
        self.copy((input, unreadable), (&self.stream, Failure::from), &self.sent)?;
        Ok(self.stream.shutdown_write()?)
    }

    fn receive(&self, output: Output) -> Result<()> {
        let unwritable = |cause| Failure::Terminal("write standard output", cause);
        self.copy((&self.stream, Failure::from), (output, unwritable), &self.received)?;
        // Close standard output, so that a program that reads it through a pipe sees the end.
        let closed =
            File::create("/dev/null").and_then(|null| Ok(rustix::stdio::dup2_stdout(null)?));
        closed.map_err(unwritable)?;
        Ok(self.stream.wait_all_read()?)
    }

    /// Copies until the input ends. Each side comes with a function that converts its errors.
    fn copy(
        &self,
        (mut from, unreadable): (impl Read, impl Fn(io::Error) -> Failure),
        (mut to, unwritable): (impl Write, impl Fn(io::Error) -> Failure),
        total: &AtomicU64,
    ) -> Result<()> {
        let mut chunk = vec![0; COPY_SIZE];
        loop {
            let count = from.read(&mut chunk).map_err(&unreadable)?;
            if count == 0 {
                return Ok(());
            }
            to.write_all(&chunk[..count]).map_err(&unwritable)?;
            total.fetch_add(count as u64, Relaxed);
            self.bar.inc(count as u64);
        }
    }
}
