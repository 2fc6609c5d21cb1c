//! `decode`: the conversations in a capture, and what went wrong in them.
//!
//! The crate `ibcm_trace` reads and merges the files, and `printer` groups and prints their MADs.
//! Standard input may be a live capture, so it is printed while it is still open.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ibcm_trace::{Error, Merged, Reader};

use crate::failure::invalid;
use crate::printer::Printer;
use crate::{Context, Failure, Result};

const BUFFER: usize = 1 << 16;
/// A pipe that is quiet for this long is taken for a live capture, and the conversations that are
/// over are printed.
const QUIET: Duration = Duration::from_secs(1);
/// A pipe that still blocks after it has been open for this long is taken for a live capture, even
/// if it is never quiet.
const LIVE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(after_help = "With -v, every field of each MAD is shown; with --json, one MAD a line.")]
pub struct Arguments {
    /// A pcap, a pcapng or a hex dump, or `-` for standard input. Several are read as one, such
    /// as one from each end
    #[arg(required = true, num_args = 1..=Merged::MAX_FILES, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[arg(from_global)]
    verbose: u8,
}

pub fn run(context: &Context, Arguments { files, verbose }: &Arguments) -> Result<()> {
    let is_pipe = |file: &&PathBuf| file.as_os_str() == "-";
    if files.iter().filter(is_pipe).count() > 1 || files.len() > Merged::MAX_FILES {
        return Err(invalid("give at most 255 files, and standard input only once"));
    }
    let name = |index: usize| match &files[index] {
        file if is_pipe(&file) => "standard input".into(),
        file => file.display().to_string(),
    };
    let warn = |index: usize, what: &dyn Display| match files.len() {
        1 => context.warn(what),
        _ => context.warn(format_args!("{}: {what}", name(index))),
    };
    let printer = RefCell::new(Printer::new(context, *verbose > 0));
    let open = |file: &PathBuf| match is_pipe(&file) {
        true => Reader::new(Pipe::start(&printer)?),
        false => Reader::new(File::open(file)?),
    };
    let readers = files
        .iter()
        .enumerate()
        .map(|(index, file)| open(file).map_err(|cause| Failure::Capture(name(index), cause)));
    let mut mads = Merged::new(readers.collect::<Result<_>>()?);
    let mut outcome = Ok(());
    let mut printed = printer.borrow_mut().name_files((0..files.len()).map(name));
    while printed.is_ok() {
        match mads.next() {
            Some(Ok(mad)) => printed = printer.borrow_mut().take(&mad),
            Some(Err((index, cause @ Error::NoMads(_)))) => warn(index, &cause),
            Some(Err((index, cause))) if outcome.is_err() => warn(index, &cause),
            Some(Err((index, cause))) => outcome = Err(Failure::Capture(name(index), cause)),
            None => break,
        }
    }
    match printed.and_then(|()| printer.borrow_mut().finish()) {
        // A reader such as `head` has closed the pipe, which is no failure.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
        printed => printed.map_err(|cause| Failure::Terminal("print the result", cause))?,
    }
    mads.warnings().for_each(|(index, warning)| warn(index, &warning));
    outcome
}

/// Standard input, which lets the printer catch up whenever it has to wait.
struct Pipe<'a> {
    chunks: Receiver<io::Result<Vec<u8>>>,
    chunk: Cursor<Vec<u8>>,
    opened: Instant,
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
        Ok(Self { chunks, chunk: Cursor::default(), opened: Instant::now(), printer })
    }

    fn wait(&self) -> io::Result<Vec<u8>> {
        if self.opened.elapsed() > LIVE {
            self.printer.borrow_mut().show_those_long_over()?;
        }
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
