//! One end of a byte stream, which is built against the release and against this tree.
//! With no argument it echoes one client. With that server's address it is the client.

use std::time::Duration;

use ibcm::{Options, Stack};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let stack = Stack::on("soft").unwrap();
    let Some(server) = std::env::args().nth(1) else {
        let listener = stack.listen("0.0.0.0:0").unwrap();
        println!("{}", listener.addresses()[0]);
        let stream = listener.accept_stream().unwrap();
        std::io::copy(&mut &stream, &mut &stream).unwrap();
        return stream.finish().unwrap();
    };
    let stream = ibcm::tokio::Stream::connect(&stack, &server, &Options::new()).await.unwrap();
    let (mut reader, mut writer) = tokio::io::split(stream);
    // In each pause, this tree's stream gives its extra memory back.
    for (length, piece, pause) in
        [(1, 1, 0), (8 << 20, 1 << 20, 3), (50_000, 7, 3), (8 << 20, 5000, 0)]
    {
        let sent: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
        let mut echo = vec![0; length];
        let write = async {
            for piece in sent.chunks(piece) {
                writer.write_all(piece).await?;
            }
            writer.flush().await
        };
        tokio::try_join!(write, reader.read_exact(&mut echo)).unwrap();
        assert!(echo == sent);
        tokio::time::sleep(Duration::from_secs(pause)).await;
    }
    writer.shutdown().await.unwrap();
    assert_eq!(reader.read(&mut [0]).await.unwrap(), 0);
    reader.unsplit(writer).close().await.unwrap();
}
