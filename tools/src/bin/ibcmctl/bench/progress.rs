//! The progress bar of a measurement.

use indicatif::{ProgressBar, ProgressStyle};

use crate::Context;

/// Makes a bar, which shows only on a terminal and never with `--json`.
pub fn bar(context: &Context, steps: u64) -> ProgressBar {
    let bar = if context.wants_json() { ProgressBar::hidden() } else { ProgressBar::new(steps) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}");
    bar.with_style(style.expect("the template is well formed"))
        .with_finish(indicatif::ProgressFinish::AndClear)
}
