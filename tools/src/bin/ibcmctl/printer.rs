//! Prints MADs as conversations with their findings, for `decode` and `watch`.
//!
//! It feeds each MAD to `ibcm_trace::Conversations`, and draws a conversation when that is
//! finished. In live mode, for `watch`, it also draws one that has paused.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Stderr, Stdout, Write};
use std::mem;
use std::time::{Duration, Instant};

use ibcm_trace::{Captured, Conversation, Conversations, Diagnosis, Finding};
use serde_json::json;

use crate::Context;

const BUFFER: usize = 1 << 16;
/// In live mode, a conversation is drawn after this long without a MAD, and again if it gets more.
const PAUSE: Duration = Duration::from_millis(500);

pub struct Printer {
    wants_json: bool,
    wants_fields: bool,
    results: BufWriter<Stdout>,
    /// In JSON, standard output has only MADs, and the findings go here.
    notices: BufWriter<Stderr>,
    /// A buffer that is reused for each drawing.
    ladder: String,
    conversations: Conversations,
    /// In live mode, the conversations that have grown since they were drawn, with the time of
    /// their latest MAD.
    grown: Option<BTreeMap<u64, Instant>>,
    pub mads: u64,
    shown: u64,
    with_problems: u64,
}

impl Printer {
    pub fn new(context: &Context, wants_fields: bool) -> Self {
        Self {
            wants_json: context.wants_json(),
            wants_fields,
            results: BufWriter::with_capacity(BUFFER, io::stdout()),
            notices: BufWriter::with_capacity(BUFFER, io::stderr()),
            ladder: String::new(),
            conversations: Conversations::default(),
            grown: None,
            mads: 0,
            shown: 0,
            with_problems: 0,
        }
    }

    /// Turns on live mode, in which `show_paused` draws conversations that are not over.
    pub fn live(self) -> Self {
        Self { grown: Some(BTreeMap::new()), ..self }
    }

    pub fn show_paused(&mut self) -> io::Result<()> {
        self.show_those_long_over()?;
        let (conversations, grown) =
            (mem::take(&mut self.conversations), self.grown.take().unwrap_or_default());
        let (paused, busy): (BTreeMap<_, _>, _) =
            grown.into_iter().partition(|(_, at)| at.elapsed() >= PAUSE);
        let drawn =
            paused.keys().filter_map(|&number| conversations.get(number)).try_for_each(|it| {
                let diagnosis = it.diagnose();
                self.draw(it.number(), &diagnosis, diagnosis.findings())
            });
        (self.conversations, self.grown) = (conversations, Some(busy));
        drawn.and_then(|()| self.flush())
    }

    /// Says which file is which, if there are several.
    pub fn name_files(&mut self, names: impl ExactSizeIterator<Item = String>) -> io::Result<()> {
        if names.len() == 1 || self.wants_json {
            return Ok(());
        }
        (1..)
            .zip(names)
            .try_for_each(|(number, name)| writeln!(self.results, "file {number}: {name}"))?;
        writeln!(self.results)
    }

    pub fn take(&mut self, mad: &Captured) -> io::Result<()> {
        if let Some(conversation) = self.conversations.push(mad) {
            self.mads += 1;
            if let Some(grown) = &mut self.grown {
                grown.insert(conversation.number(), Instant::now());
            }
            if self.wants_json {
                writeln!(self.results, "{}", conversation.last_as_json())?;
            }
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
        let diagnosis = conversation.diagnose();
        let findings = diagnosis.findings();
        self.shown += 1;
        self.with_problems += u64::from(findings.iter().any(|finding| finding.kind != "partial"));
        // In live mode, a conversation that has not grown has been drawn already.
        match self.grown.as_mut().map(|grown| grown.remove(&conversation.number())) {
            Some(None) => Ok(()),
            _ => self.draw(conversation.number(), &diagnosis, findings),
        }
    }

    fn draw(
        &mut self,
        number: u64,
        diagnosis: &Diagnosis<'_>,
        findings: Vec<Finding>,
    ) -> io::Result<()> {
        if self.wants_json {
            for Finding { frame, kind, text, lost } in findings {
                let mut line = json!({
                    "finding": kind, "conversation": number, "frame": frame.frame, "text": text,
                });
                if frame.file > 0 {
                    line["file"] = frame.file.into();
                }
                if let Some((message, copies)) = lost {
                    (line["message"], line["copies"]) = (message.into(), copies.into());
                }
                let _ = self.notices.write_all(format!("{line}\n").as_bytes());
            }
            return Ok(());
        }
        self.ladder.clear();
        diagnosis.draw(&mut self.ladder, self.wants_fields);
        self.results.write_all(self.ladder.as_bytes())?;
        for finding in findings {
            writeln!(self.results, "  ! frame {}: {}", finding.frame, finding.text)?;
        }
        writeln!(self.results)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.results.flush()?;
        let _ = self.notices.flush();
        Ok(())
    }

    pub fn show_those_long_over(&mut self) -> io::Result<()> {
        self.conversations.finish_those_long_over();
        self.show_finished()
    }

    /// Prints every conversation that is over, without waiting for resends.
    pub fn catch_up(&mut self) -> io::Result<()> {
        self.conversations.finish_those_over();
        self.show_finished()?;
        self.flush()
    }

    pub fn finish(&mut self) -> io::Result<()> {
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
