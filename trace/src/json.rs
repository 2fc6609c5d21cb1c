//! A MAD as one line of JSON. No string in it needs escaping: a peer's bytes are in hex.

use std::fmt::{self, Display, Formatter};

use crate::Captured;
use crate::content::Content;
use crate::fields::{self, Fields, Value};
use crate::summary::{Hex, Summary};

impl Captured {
    /// An object with every field, as a member of the conversation with this number.
    pub fn json(&self, conversation: u64) -> impl Display {
        Line(self, conversation)
    }
}

struct Line<'a>(&'a Captured, u64);

impl Display for Line<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self(Captured { frame, time, source, destination, bytes }, conversation) = self;
        let content = Content::of(bytes);
        write!(f, r#"{{"frame":{frame},"time":{}.{:09},"#, time.as_secs(), time.subsec_nanos())?;
        write!(f, r#""src":"{source}","dst":"{destination}","message":"{}","#, content.name())?;
        write!(f, r#""conversation":{conversation},"summary":"{}","#, Summary(&content, bytes))?;
        f.write_str(r#""fields":"#)?;
        object(f, &fields::of(&content, bytes))?;
        f.write_str("}")
    }
}

fn object(f: &mut Formatter<'_>, fields: &Fields) -> fmt::Result {
    for (index, (name, value)) in fields.iter().enumerate() {
        f.write_str(if index == 0 { "{\"" } else { ",\"" })?;
        f.write_str(name)?;
        f.write_str("\":")?;
        match value {
            Value::Flag(flag) => flag.fmt(f),
            Value::Number(number) | Value::Id(number) => number.fmt(f),
            Value::Code(number, text) => write!(f, r#"{number},"{name}_text":"{text}""#),
            Value::Text(text) => write!(f, "\"{text}\""),
            Value::Bytes(bytes) => write!(f, "\"{}\"", Hex(bytes)),
            Value::Group(fields) => object(f, fields),
            Value::List(records) => {
                f.write_str("[")?;
                for (index, record) in records.iter().enumerate() {
                    f.write_str(if index == 0 { "" } else { "," })?;
                    object(f, record)?;
                }
                f.write_str("]")
            }
        }?;
    }
    f.write_str("}")
}
