//! `decode`: the conversations in a capture, and what went wrong in them.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufWriter, Cursor, Read, Stderr, Stdout, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{mem, thread};

use ibcm_trace::{Captured, Conversation, Conversations, Error, Reader};
use serde_json::json;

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

struct Printer {
    wants_json: bool,
    wants_fields: bool,
    results: BufWriter<Stdout>,
    /// In JSON, standard output has only MADs, and the findings go here.
    notices: BufWriter<Stderr>,
    conversations: Conversations,
    mads: u64,
    shown: u64,
    with_problems: u64,
}

impl Printer {
    fn new(context: &Context, wants_fields: bool) -> Self {
        Self {
            wants_json: context.wants_json(),
            wants_fields,
            results: BufWriter::with_capacity(BUFFER, io::stdout()),
            notices: BufWriter::with_capacity(BUFFER, io::stderr()),
            conversations: Conversations::default(),
            mads: 0,
            shown: 0,
            with_problems: 0,
        }
    }

    fn take(&mut self, mad: Captured) -> io::Result<()> {
        self.mads += 1;
        let number = self.conversations.push(mad.clone());
        if self.wants_json {
            writeln!(self.results, "{}", mad.json(number))?;
        }
        self.show_finished()
    }

    fn show_finished(&mut self) -> io::Result<()> {
        while let Some(conversation) = self.conversations.pop_finished() {
            self.show(&conversation)?;
        }
        Ok(())
    }

    fn show(&mut self, conversation: &Conversation) -> io::Result<()> {
        let findings = conversation.findings();
        self.shown += 1;
        self.with_problems += u64::from(findings.iter().any(|finding| finding.kind != "partial"));
        if self.wants_json {
            for it in findings {
                let number = conversation.number();
                let line = json!({
                    "finding": it.kind, "conversation": number, "frame": it.frame, "text": it.text,
                });
                let _ = self.notices.write_all(format!("{line}\n").as_bytes());
            }
            return Ok(());
        }
        write!(self.results, "{}", conversation.ladder(self.wants_fields))?;
        for finding in findings {
            writeln!(self.results, "  ! frame {}: {}", finding.frame, finding.text)?;
        }
        writeln!(self.results)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.results.flush()?;
        let _ = self.notices.flush();
        Ok(())
    }

    fn catch_up(&mut self) -> io::Result<()> {
        self.conversations.finish_those_over();
        self.show_finished()?;
        self.flush()
    }

    fn finish(&mut self) -> io::Result<()> {
        mem::take(&mut self.conversations).into_rest().try_for_each(|it| self.show(&it))?;
        let Self { mads, shown, with_problems, .. } = *self;
        if !self.wants_json && mads > 0 {
            let [s, t] = [mads, shown].map(|count| if count == 1 { "" } else { "s" });
            writeln!(
                self.results,
                "{mads} MAD{s} in {shown} conversation{t}, {with_problems} with problems"
            )?;
        }
        self.flush()
    }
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
