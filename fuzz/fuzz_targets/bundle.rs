//! Support bundles: as an archive, and as commands with their outputs.

#![no_main]

use podpath_bundle::{Bundles, walk_stream};
use podpath_netfilter::decode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut bundles = Bundles::default();
    let _ = walk_stream("bundle", bytes, &mut bundles);
    let _ = bundles.add_transcript("commands", &decode(bytes));
    for node in bundles.finish().into_iter().flat_map(|contents| contents.nodes) {
        let texts =
            node.snapshot.firewall.iter().flat_map(|it| &it.dumps).map(|it| (it.source, it.text.printed()));
        let texts: Vec<_> = texts.collect();
        let dumps: Vec<_> = texts.iter().map(|(source, text)| (*source, text.as_bytes())).collect();
        podpath_fuzz::read_and_replay(&dumps, Some(&node.snapshot));
    }
});
