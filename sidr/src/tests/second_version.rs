//! Asking again in our own class version.

use ibcm_mad::agent::Versions;

use super::*;

/// A client that has got the kernel's refusal and a copy of it, and the request that it then sent.
fn refused(now: Instant) -> (Lookups, CmMad) {
    let (mut client, mut kernel) = (Lookups::default(), Lookups::default());
    let params = LookupParams { versions: Versions::Both, ..QUESTION };
    client.resolve(now, SERVER, &params, &mut CountingChoices::below_wrap(1));
    let incoming = kernel.receive(now, CLIENT, sent(&mut client, SERVER)).unwrap();
    kernel.refuse(now, incoming, SidrStatus::Unsupported);
    let refusal = sent(&mut kernel, CLIENT);
    assert_eq!(refusal.class_version, 2);
    for _ in 0..2 {
        assert!(client.receive(now, SERVER, refusal.clone()).is_none());
    }
    let second = sent(&mut client, SERVER);
    assert_eq!((second.class_version, client.poll_event()), (0x42, None));
    (client, second)
}

fn status(client: &mut Lookups) -> SidrStatus {
    let Some((_, Event::Answered(reply))) = client.poll_event() else { panic!("no answer") };
    reply.status
}

#[test]
fn a_service_beside_the_kernel_answers_in_the_version_that_it_was_asked_in() {
    let now = Instant::now();
    let (mut client, request) = refused(now);
    let reply = serve(&mut Lookups::default(), now, CLIENT, &request);
    assert_eq!(reply.class_version, 0x42);
    assert!(client.receive(now, SERVER, reply).is_none());
    assert_eq!(status(&mut client), SidrStatus::Success);
}

#[test]
fn after_two_seconds_of_silence_the_first_refusal_stands() {
    let start = Instant::now();
    let ((mut client, _), mut now) = (refused(start), start);
    while let Some(due) = client.next_deadline() {
        now = due;
        client.handle_timers(now);
    }
    assert_eq!((now - start, client.counters().resent), (Duration::from_secs(2), 7));
    assert_eq!(status(&mut client), SidrStatus::Unsupported);
}
