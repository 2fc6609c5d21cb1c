//! `doctor`: what is wrong with this host, and what mends it.

use crate::{Context, Result};

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(context: &Context, _: &Arguments) -> Result<()> {
    context.line(format!("{} {}", context.socket().display(), context.global().beside_kernel))
}
