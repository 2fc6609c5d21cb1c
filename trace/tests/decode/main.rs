//! Reading captures, and telling what happened in them.

mod conversations;
mod files;
mod formats;
mod properties;
mod with_tools;
