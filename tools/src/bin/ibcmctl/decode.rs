//! `decode`: the conversations in a capture, and what went wrong in them.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ibcm_trace::{Error, Reader};

use crate::printer::Printer;
use crate::{Context, Failure, Result};

const BUFFER: usize = 1 << 16;
/// When a pipe has been quiet for so long, somebody is watching a live capture.
const QUIET: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "With -v, every field of each MAD is shown; with --json, one MAD a line.")]
pub struct Arguments {
    /// A pcap, a pcapng or a hex dump, or `-` for standard input
    file: PathBuf,
    #[arg(from_global)]
    verbose: u8,
}

pub fn run(context: &Context, Arguments { file, verbose }: &Arguments) -> Result<()> {
    let is_pipe = file.as_os_str() == "-";
    let name = if is_pipe { "standard input".into() } else { file.display().to_string() };
    let unreadable = |cause| Failure::Capture(name.clone(), cause);
    let printer = RefCell::new(Printer::new(context, *verbose > 0));
    let input: Box<dyn Read> = if is_pipe {
        Box::new(Pipe::start(&printer)?)
    } else {
        Box::new(File::open(file).map_err(|cause| unreadable(cause.into()))?)
    };
    let mut reader = Reader::new(input).map_err(unreadable)?;
    let mut outcome = Ok(());
    let mut printed = Ok(());
    while printed.is_ok() {
        match reader.next() {
            Some(Ok(mad)) => printed = printer.borrow_mut().take(mad),
            Some(Err(cause @ Error::NoMads(_))) => context.warn(cause),
            Some(Err(cause)) => outcome = Err(unreadable(cause)),
            None => break,
        }
    }
    match printed.and_then(|()| printer.borrow_mut().finish()) {
        // As with `head`: the reader has seen enough.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
        printed => printed.map_err(|cause| Failure::Terminal("print the result", cause))?,
    }
    if printer.borrow().mads > 0 {
        reader.warnings().iter().for_each(|warning| context.warn(warning));
    }
    outcome
}

/// Standard input, which lets the printer catch up whenever it has to wait.
struct Pipe<'a> {
    chunks: Receiver<io::Result<Vec<u8>>>,
    chunk: Cursor<Vec<u8>>,
    printer: &'a RefCell<Printer>,
}

impl<'a> Pipe<'a> {
    fn start(printer: &'a RefCell<Printer>) -> io::Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(4);
        thread::Builder::new().spawn(move || {
            let mut room = vec![0; BUFFER];
            loop {
                let chunk = io::stdin().read(&mut room).map(|length| room[..length].to_vec());
                if chunk.as_ref().is_ok_and(Vec::is_empty) || sender.send(chunk).is_err() {
                    break;
                }
            }
        })?;
        Ok(Self { chunks, chunk: Cursor::default(), printer })
    }

    fn wait(&self) -> io::Result<Vec<u8>> {
        self.printer.borrow_mut().flush()?;
        match self.chunks.recv_timeout(QUIET) {
            Ok(chunk) => return chunk,
            Err(RecvTimeoutError::Timeout) => self.printer.borrow_mut().catch_up()?,
            Err(RecvTimeoutError::Disconnected) => {}
        }
        self.chunks.recv().unwrap_or(Ok(Vec::new()))
    }
}

impl Read for Pipe<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            self.chunk = Cursor::new(self.chunks.try_recv().unwrap_or_else(|_| self.wait())?);
        }
        self.chunk.read(room)
    }
}
