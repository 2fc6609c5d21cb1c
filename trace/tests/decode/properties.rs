//! No input makes the decoder panic, lose a MAD or print a peer's bytes raw.

use ibcm_trace::{Captured, Conversations, Endpoint, Reader};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::files::*;
use crate::formats::{dumps, every_link};

fn files() -> Vec<Vec<u8>> {
    let linked: Vec<_> = every_link().into_iter().map(|(link, frame, _)| (link, frame)).collect();
    let mut files = vec![recording("lost-rtu.pcap"), pcapng(&linked), pcapng(&linked[..1])];
    files.extend(linked.into_iter().map(|(link, frame)| pcap(link, usize::MAX, &[frame])));
    files.extend(dumps().1.into_iter().map(String::into_bytes));
    files
}

fn assert_is_shown_safely(mads: Vec<Captured>) {
    let (mut conversations, mut count) = (Conversations::default(), 0);
    for mad in mads {
        let mad = Captured { observation: Default::default(), ..mad };
        let line = conversations.push(&mad).unwrap().last_as_json().to_string();
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line).unwrap()["frame"], mad.frame);
        count += 1;
    }
    let conversations: Vec<_> = conversations.into_rest().collect();
    assert_eq!(conversations.iter().flat_map(|it| it.mads()).count(), count);
    for diagnosis in conversations.iter().map(|it| it.diagnose()) {
        let mut text = String::new();
        diagnosis.draw(&mut text, true);
        text.extend(diagnosis.findings().into_iter().map(|finding| finding.text));
        assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')), "{text:?}");
    }
}

fn recorded_mads() -> Vec<Captured> {
    let names = ["slow-accept.pcap", "no-listener.pcap", "udaddy.pcap", "nvme-discovery.pcap"];
    names.into_iter().flat_map(mads).chain(mads("opensm-sa.txt").into_iter().take(30)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_ends_in_mads_or_an_error(
        mut file in select(files()),
        edits in vec((any::<Index>(), any::<bool>(), any::<u8>()), 0..8),
        cut in any::<Option<Index>>(),
    ) {
        for (place, is_in_headers, byte) in edits {
            let at = place.index(if is_in_headers { 128 } else { file.len() });
            file[at] = byte;
        }
        file.truncate(cut.map_or(usize::MAX, |cut| cut.index(file.len())));
        if let Ok(reader) = Reader::new(&file[..]) {
            let items: Vec<_> = reader.collect();
            prop_assert!(items.split_last().unwrap().1.iter().all(Result::is_ok));
            assert_is_shown_safely(items.into_iter().flatten().collect());
        }
    }

    #[test]
    fn damaged_mads_in_any_order_are_all_shown(
        picks in vec((select(recorded_mads()), vec((1..256usize, any::<u8>()), 0..40)), 1..12),
        attributes in vec(0x10..0x1cu8, 0..4),
        has_addresses in any::<bool>(),
    ) {
        let mut mads = Vec::new();
        for (mut mad, edits) in picks {
            edits.into_iter().for_each(|(at, byte)| mad.bytes[at] = byte);
            if !has_addresses {
                (mad.source, mad.destination) = (Endpoint::Unknown, Endpoint::Unknown);
            }
            mads.push(mad);
        }
        mads.iter_mut().zip(attributes).for_each(|(mad, attribute)| mad.bytes[17] = attribute);
        assert_is_shown_safely(mads);
    }
}
