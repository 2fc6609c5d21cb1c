//! A minimal HTTP server for `--metrics`. It answers one request on each connection, on a thread of
//! its own.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

/// The most connections served at once. A new one closes the oldest, so that stalled clients keep
/// nobody out.
const MAX_READERS: usize = 16;
const MAX_REQUEST: u64 = 8192;
const IO_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to pause after `accept` fails, as it does when descriptors or memory run out.
const PAUSE: Duration = Duration::from_millis(100);

/// Answers `GET /metrics` with `text()`, for ever.
pub fn serve(listener: &TcpListener, text: impl Fn() -> String + Clone + Send + 'static) {
    let mut readers = VecDeque::<Weak<TcpStream>>::new();
    for stream in listener.incoming() {
        let Ok(stream) = stream.map(Arc::new) else {
            thread::sleep(PAUSE);
            continue;
        };
        readers.retain(|reader| reader.strong_count() > 0);
        if readers.len() == MAX_READERS
            && let Some(oldest) = readers.pop_front().and_then(|reader| reader.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        readers.push_back(Arc::downgrade(&stream));
        let text = text.clone();
        if let Err(error) = thread::Builder::new().spawn(move || answer(&stream, text)) {
            tracing::debug!("cannot answer a request for metrics: {error}");
        }
    }
}

fn answer(mut stream: &TcpStream, text: impl Fn() -> String) -> io::Result<()> {
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    stream.set_write_timeout(Some(IO_TIMEOUT))?;
    let request = request_line(stream).unwrap_or_default();
    let words: Vec<_> = request.split(' ').collect();
    let refusal = |status| (status, "text/plain", "GET /metrics\n".to_owned());
    let (status, kind, body) = match words[..] {
        ["GET" | "HEAD", target, _] if target.split('?').next() == Some("/metrics") => {
            ("200 OK", "application/openmetrics-text; version=1.0.0; charset=utf-8", text())
        }
        ["GET" | "HEAD", _, _] => refusal("404 Not Found"),
        [_, _, _] => refusal("501 Not Implemented"),
        _ => refusal("400 Bad Request"),
    };
    let length = body.len();
    let body = if words[0] == "HEAD" { "" } else { &body };
    let headers = format!("Content-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close");
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())
}

/// Returns the request's first line. It reads the headers too, since closing a socket with unread
/// bytes would reset it and lose the answer.
fn request_line(stream: &TcpStream) -> Option<String> {
    let mut lines = BufReader::new(stream.take(MAX_REQUEST)).lines().map_while(Result::ok);
    let first = lines.next()?;
    lines.any(|line| line.is_empty()).then_some(first)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn start() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || serve(&listener, || "up 1\n".into()));
        address
    }

    fn ask(address: SocketAddr, request: &[u8]) -> String {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(request).unwrap();
        io::read_to_string(stream).unwrap()
    }

    #[test]
    fn each_request_gets_its_status_and_body() {
        let address = start();
        let (endless, hint) = (vec![b'a'; MAX_REQUEST as usize], "GET /metrics\n");
        for (request, status, body) in [
            (&b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"[..], 200, "up 1\n"),
            (b"GET /metrics?a=b HTTP/1.0\n\n", 200, "up 1\n"),
            (b"HEAD /metrics HTTP/1.1\r\n\r\n", 200, ""),
            (b"GET / HTTP/1.1\r\n\r\n", 404, hint),
            (b"PUT /metrics HTTP/1.1\r\n\r\n", 501, hint),
            (b"\xff\xfe\n", 400, hint),
            (&endless, 400, hint),
        ] {
            let answer = ask(address, request);
            assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{answer}");
            assert_eq!(answer.split_once("\r\n\r\n").unwrap().1, body);
        }
    }

    #[test]
    fn stalled_readers_make_room_for_a_new_one() {
        let address = start();
        let stalled: Vec<_> =
            (0..2 * MAX_READERS).map(|_| TcpStream::connect(address).unwrap()).collect();
        assert!(ask(address, b"GET /metrics HTTP/1.1\r\n\r\n").ends_with("up 1\n"));
        // One that had only timed out would have been told 400.
        assert_eq!(io::read_to_string(&stalled[0]).unwrap(), "");
    }
}
