//! `iptables-save` and `iptables -S`.

#![no_main]

use podpath_fuzz::read_and_replay;
use podpath_recording::DumpSource;

libfuzzer_sys::fuzz_target!(|text: &[u8]| read_and_replay(&[(DumpSource::IptablesNft, text)], None));
