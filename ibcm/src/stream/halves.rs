//! The two halves of a blocking stream. `blocking` implements `Read` and `Write` for `&Stream`, and
//! this file forwards them for `Stream` and for each half.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::ops::Deref;
use std::sync::Arc;

use super::Stream;

/// The half of a [`Stream`] that reads. The stream closes once both halves are dropped.
#[derive(Debug)]
pub struct OwnedReadHalf(Arc<Stream>);

/// The half of a [`Stream`] that writes. Dropping it ends the writing half without waiting, or in
/// a panic aborts the stream.
#[derive(Debug)]
pub struct OwnedWriteHalf(Arc<Stream>);

impl Stream {
    /// Splits it into halves that can move to different threads. Each dereferences to the stream.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let shared = Arc::new(self);
        (OwnedReadHalf(shared.clone()), OwnedWriteHalf(shared))
    }
}

impl Deref for OwnedReadHalf {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Deref for OwnedWriteHalf {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if std::thread::panicking() { self.0.abort() } else { self.0.begin_shutdown() }
    }
}

/// Gives a method of `&Stream` to a type that is or has a stream.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty)?) -> $result:ty;)+) => {$(
        fn $name(&mut self $(, $argument: $type)?) -> io::Result<$result> {
            let mut stream: &Stream = self;
            stream.$name($($argument)?)
        }
    )+};
}

macro_rules! reads_and_writes {
    ($reader:ty, $writer:ty) => {
        impl Read for $reader {
            forward! {
                read(into: &mut [u8]) -> usize;
                read_vectored(into: &mut [IoSliceMut<'_>]) -> usize;
            }
        }

        impl Write for $writer {
            forward! {
                write(bytes: &[u8]) -> usize;
                write_vectored(parts: &[IoSlice<'_>]) -> usize;
                flush() -> ();
            }
        }
    };
}

reads_and_writes!(Stream, Stream);
reads_and_writes!(OwnedReadHalf, OwnedWriteHalf);
