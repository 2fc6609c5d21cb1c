//! Draws a conversation as a ladder diagram, with one arrow for each MAD. This is the text that
//! `ibcmctl decode` and `watch` print.

use std::fmt::{self, Write};
use std::net::IpAddr;

use crate::conversation::Kind;
use crate::fields::{self, Fields, Value};
use crate::summary::{Private, Summary};
use crate::{Conversation, Diagnosis, Endpoint};

const SHAFT: &str = "--------------------";
const MARGIN: &str = "                    ";

impl Diagnosis<'_> {
    /// Adds a heading to `text`, and a line for each MAD: its frame, the milliseconds since the
    /// first, an arrow and its summary. The end that began is on the left.
    pub fn draw(&self, text: &mut String, with_fields: bool) {
        self.ladder(text, with_fields).expect("a string takes any text");
    }

    /// Does the work of `draw`. It pads by hand, since `write!` with widths would take more time
    /// than all the rest of `decode`.
    fn ladder(&self, text: &mut String, with_fields: bool) -> fmt::Result {
        let Conversation { number, kind, ends: [left, right], entries, .. } = self.conversation;
        let (start, mut digits) = (entries[0].captured.time, itoa::Buffer::new());
        text.extend(["#", digits.format(*number), " "]);
        match kind {
            Kind::Connection => text.write_str("connection"),
            Kind::Lookup => text.write_str("SIDR lookup"),
            Kind::Query => text.write_str("SA query"),
            Kind::Report => text.write_str("SA report"),
            Kind::Other(class) => write!(text, "management class {class:#04x}"),
        }?;
        let has_addresses = *left != Endpoint::Unknown;
        let has_times = has_addresses || self.is_timed();
        if has_addresses {
            for (before, end) in [(" ", left), (" -> ", right)] {
                text.push_str(before);
                let Endpoint::Ip(IpAddr::V4(ip)) = end else {
                    write!(text, "{end}")?;
                    continue;
                };
                for (dot, part) in ["", ".", ".", "."].into_iter().zip(ip.octets()) {
                    text.extend([dot, digits.format(part)]);
                }
            }
        }
        if has_times {
            write!(text, ", at {start:.6} s")?;
        }
        if let Some(number) = self.conversation.continued_as.filter(|it| it != number) {
            write!(text, ", continued as #{number}")?;
        }
        text.push('\n');
        for (at, (entry, content)) in entries.iter().zip(&self.contents).enumerate() {
            let mad = &entry.captured;
            text.push_str("  frame ");
            let column = text.len() + 6;
            if mad.observation.file > 0 {
                text.extend([digits.format(mad.observation.file), ":"]);
            }
            text.push_str(digits.format(mad.frame));
            text.push_str(&MARGIN[..column.saturating_sub(text.len())]);
            if has_times {
                let micros = (mad.time - start).0.max(0) / 1000;
                let whole = digits.format(micros / 1000);
                text.extend([&MARGIN[..7_usize.saturating_sub(whole.len()).max(1)], whole, "."]);
                text.extend([&digits.format(1000 + micros % 1000)[1..], " ms"]);
            }
            let name = content.name();
            let [tail, head] =
                if entry.side == 0 { ["  |--- ", ">|  "] } else { ["  |<-- ", "-|  "] };
            let shaft = &SHAFT[name.len()..if *kind == Kind::Connection { 10 } else { 18 }];
            text.extend([tail, name, " ", shaft, head]);
            if self.is_lost(at) {
                text.push_str("lost: ");
            }
            match entry.repeats.map(|index| entries[usize::from(index)].captured.number()) {
                Some(frame) => writeln!(text, "again, as in frame {frame}"),
                None => writeln!(text, "{}", Summary(content, &mad.bytes)),
            }?;
            if with_fields {
                list(text, &fields::of(content, &mad.bytes), 6)?;
            }
        }
        Ok(())
    }
}

fn list(f: &mut String, fields: &Fields, depth: usize) -> fmt::Result {
    let margin = &MARGIN[..depth];
    fields.iter().try_for_each(|(name, value)| match value {
        Value::Flag(flag) => writeln!(f, "{margin}{name}: {flag}"),
        Value::Number(number) => writeln!(f, "{margin}{name}: {number}"),
        Value::Id(number) => writeln!(f, "{margin}{name}: {number:#x}"),
        Value::Code(number, text) => writeln!(f, "{margin}{name}: {number} ({text})"),
        Value::Text(text) => writeln!(f, "{margin}{name}: {text}"),
        Value::Bytes(bytes) => writeln!(f, "{margin}{name}: {}", Private(bytes)),
        Value::Group(fields) => {
            writeln!(f, "{margin}{name}:")?;
            list(f, fields, depth + 2)
        }
        Value::List(records) => records.iter().enumerate().try_for_each(|(index, record)| {
            writeln!(f, "{margin}{name}[{index}]:")?;
            list(f, record, depth + 2)
        }),
    })
}
