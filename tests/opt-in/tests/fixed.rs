//! Two fixed queue pairs that the CM has connected: on a soft device, or that of `IBCM_DEVICE`.

use std::thread;
use std::time::Duration;

use ibcm::datapath::{Error, FixedQueuePair, WcStatus};
use ibcm::{Access, Options, Stack};

const DEPTH: u32 = 4;
const SIZE: usize = 3000;
const TIMEOUT: Duration = Duration::from_secs(60);

fn message(number: usize) -> Vec<u8> {
    vec![number as u8; number * 100]
}

#[test]
fn messages_and_writes_arrive_in_order_until_the_connection_ends() {
    let device = std::env::var("IBCM_DEVICE").unwrap_or("soft".into());
    let stack = Stack::builder().devices(device.parse::<ibcm::Devices>().unwrap()).open().unwrap();
    let listener = stack.listen("0.0.0.0:0").unwrap();
    let route = stack.route(listener.addresses()[0], &Options::new()).unwrap();
    let [mut sender, mut receiver] =
        [(); 2].map(|()| FixedQueuePair::new(route.domain(), DEPTH, DEPTH, SIZE).unwrap());
    let exposed = route.domain().expose(8, Access::REMOTE_WRITE).unwrap();
    let (accepting, connecting) = (receiver.control(), route.adopt(sender.control()).unwrap());
    let (_server, client) = thread::scope(|scope| {
        let server = scope.spawn(|| listener.next_request()?.adopt(accepting)?.accept());
        let client = connecting.connect().unwrap();
        (server.join().unwrap().unwrap(), client)
    });

    for lap in 0..10 {
        receiver.post_receives().unwrap();
        let mut draft = sender.draft().unwrap();
        draft[..8].fill(lap as u8 + 1);
        draft.write(8, exposed.remote()).unwrap();
        let messages = [0, 1, 2].map(|place| message(3 * lap + place));
        for message in &messages {
            let mut draft = sender.draft().unwrap();
            draft[..message.len()].copy_from_slice(message);
            draft.send(message.len()).unwrap();
        }
        sender.submit().unwrap();
        let mut outstanding = DEPTH as usize;
        while outstanding > 0 {
            let ended = sender.wait(TIMEOUT).unwrap();
            assert_ne!(ended, 0);
            outstanding -= ended;
        }
        for message in &messages {
            receiver.wait(TIMEOUT).unwrap();
            assert_eq!(receiver.recv(), Some(&message[..]));
        }
        let mut written = [0; 8];
        exposed.read_at(0, &mut written).unwrap();
        assert_eq!(written, [lap as u8 + 1; 8]);
    }
    client.close().unwrap();
    assert!(matches!(receiver.wait(TIMEOUT), Err(Error::Failed(WcStatus::Flushed))));
}
