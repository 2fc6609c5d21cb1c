//! `replay`: a capture's conversations, played against our state machines.
//!
//! `ibcm_trace::replay` plays each conversation. This module prints the verdicts and their totals,
//! and fails if any conversation differs.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ibcm_trace::replay::{self, Difference, Report, Verdict};
use ibcm_trace::{Conversation, Conversations, Error, Reader};
use serde_json::{Value, json};

use crate::{Context, Failure, Result};

#[derive(clap::Args)]
pub struct Arguments {
    /// A pcap, a pcapng or a hex dump; - reads standard input
    file: PathBuf,
}

#[derive(Default)]
struct Totals {
    clean: usize,
    partial: usize,
    not_replayed: usize,
    differing: usize,
    first: Option<Difference>,
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<()> {
    let failed = |cause: Error| {
        let cause = format!("{}: {cause}", arguments.file.display());
        Failure::Terminal("read the capture", io::Error::other(cause))
    };
    let mut reader = open(&arguments.file).map_err(failed)?;
    let (start, mut totals, mut reading) = (Instant::now(), Totals::default(), Ok(()));
    let mut play = |conversation: Conversation| {
        let Some(report) = replay::play(start, &conversation) else { return Ok(()) };
        let printed = context.result(describe(&report), to_json(&report));
        totals.count(report.verdict);
        unless_unread(printed)
    };
    let mut conversations = Conversations::default();
    for captured in &mut reader {
        match captured {
            Ok(captured) => _ = conversations.push(&captured),
            Err(cause @ Error::NoMads(_)) => context.warn(cause),
            // What came before a damaged frame is still worth playing.
            Err(cause) => reading = Err(failed(cause)),
        }
        std::iter::from_fn(|| conversations.pop_finished()).try_for_each(&mut play)?;
    }
    reader.warnings().iter().for_each(|warning| context.warn(warning));
    conversations.into_rest().try_for_each(play)?;
    let Totals { clean, partial, not_replayed, differing, first } = totals;
    if reading.is_err() && clean + partial + not_replayed + differing == 0 {
        return reading;
    }
    let mut text = format!(
        "{clean} clean, {partial} partial, {not_replayed} not replayed, {differing} differing"
    );
    text.extend(first.iter().map(|first| format!("\nfirst difference: {first}")));
    let json = json!({
        "clean": clean,
        "partial": partial,
        "not_replayed": not_replayed,
        "differing": differing,
        "first_difference": first.as_ref().map(difference_to_json),
    });
    unless_unread(context.result(text, json))?;
    reading.and(first.map_or(Ok(()), |_| Err(Failure::InResult)))
}

/// Ignores a broken pipe, so that the exit status gives the verdict even when the output goes to
/// `head`.
fn unless_unread(printed: Result<()>) -> Result<()> {
    match printed {
        Err(Failure::Terminal(_, cause)) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed,
    }
}

fn open(path: &Path) -> std::result::Result<Reader<'static>, Error> {
    if path == Path::new("-") { Reader::new(io::stdin()) } else { Reader::new(File::open(path)?) }
}

impl Totals {
    fn count(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::Clean => self.clean += 1,
            Verdict::Partial(_) => self.partial += 1,
            Verdict::NotReplayed(_) => self.not_replayed += 1,
            Verdict::Differs(difference) => {
                self.differing += 1;
                // Conversations overlap, so a later one may go wrong sooner.
                let both = self.first.take().into_iter().chain([difference]);
                self.first = both.min_by_key(|difference| difference.frame);
            }
        }
    }
}

fn describe(report: &Report) -> String {
    let Report { protocol, first_frame, source, destination, mads, verdict } = report;
    let verdict = match verdict {
        Verdict::Clean => "clean".into(),
        Verdict::Partial(what) => format!("partial: {what}"),
        Verdict::NotReplayed(why) => format!("not replayed: {why}"),
        Verdict::Differs(difference) => format!("differs: {difference}"),
    };
    let mads = if *mads == 1 { "1 MAD".into() } else { format!("{mads} MADs") };
    format!("{protocol} {source} -> {destination}, {mads} from #{first_frame}: {verdict}")
}

fn to_json(report: &Report) -> Value {
    let (verdict, reason, difference) = match &report.verdict {
        Verdict::Clean => ("clean", None, None),
        Verdict::Partial(what) => ("partial", Some(what), None),
        Verdict::NotReplayed(why) => ("not_replayed", Some(why), None),
        Verdict::Differs(difference) => ("differs", None, Some(difference_to_json(difference))),
    };
    json!({
        "protocol": report.protocol.to_string(),
        "first_frame": report.first_frame,
        "src": report.source.to_string(),
        "dst": report.destination.to_string(),
        "mads": report.mads,
        "verdict": verdict,
        "reason": reason,
        "difference": difference,
    })
}

fn difference_to_json(Difference { frame, message, field, trace, ours }: &Difference) -> Value {
    json!({ "frame": frame, "message": message, "field": field, "trace": trace, "ours": ours })
}
