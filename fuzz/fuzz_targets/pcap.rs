//! A pcap or pcapng file, gzip or not. It is judged as two captures of which one lacks a few packets, so that the code
//! that compares captures runs too.

#![no_main]

use std::io::Cursor;
use std::path::Path;

use podpath_analysis::diagnose::analyse;
use podpath_analysis::kubernetes::Objects;
use podpath_analysis::path::Recorded;
use podpath_pcap::{Capture, Reader};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let read = |name: &str, stride: usize| {
        let reader = Reader::new(&Capture::of_file(Path::new(name)), Cursor::new(bytes.to_vec())).ok()?;
        let header = reader.header().clone();
        let kept =
            reader.enumerate().filter(|(index, _)| index % stride != stride - 1).map(|(_, record)| record);
        Recorded::from_records(name.to_owned(), header, kept).ok()
    };
    let recordings = [read("a.pcap", usize::MAX), read("b.pcap", 2 + bytes.len() % 7)];
    analyse(recordings.into_iter().flatten().collect(), &Objects::default());
});
