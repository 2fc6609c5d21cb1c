//! Prints the `tracing` events of this library and the stack to standard error, if `IBCM_LOG` asks
//! for them. `entry::enter` starts the log on the first call.

use std::sync::Once;
use std::{env, io};

use ibcm_sys::without_fork;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// A minimal subscriber. It has no thread-local buffer, because that would be gone in an `atexit`
/// handler. It takes no lock, because a child of `fork` could find one held for ever.
struct Log(Level);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        SystemTime.format_time(&mut Writer::new(&mut line)).ok();
        line += &format!(" {:>5} ", event.metadata().level());
        DefaultFields::new().format_fields(Writer::new(&mut line), event).ok();
        line.push('\n');
        rustix::io::retry_on_intr(|| rustix::io::write(io::stderr(), line.as_bytes())).ok();
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

/// Starts the log, once. `IBCM_LOG` names a level, and an unknown value means `info`. If it is
/// unset, `0` or `off`, nothing is printed.
pub fn start() {
    static STARTED: Once = Once::new();
    let start = || {
        let wanted = env::var("IBCM_LOG").unwrap_or_default().trim().to_lowercase();
        let level = match wanted.as_str() {
            "" | "0" | "off" => return,
            // To tracing these are `error` and `warn`, which would explain no failure.
            "1" | "2" => Level::INFO,
            name => name.parse().unwrap_or(Level::INFO),
        };
        tracing::subscriber::set_global_default(Log(level)).ok();
    };
    if !STARTED.is_completed() {
        without_fork(|| STARTED.call_once(start));
    }
}
