//! Reads and writes recordings as the frozen types of format version 1.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

pub use podpath_recording::v1::{
    Address, Budget, Conntrack, CtState, DropSite, Dump, DumpSource, End, Event, EventKind, FdbEntry,
    Features, Filter, Firewall, Header, Hook, HookVerdict, Link, Listener, Loss, LossKind, Neighbour,
    NextHop, Proto, Record, Route, RouteKind, RoutingAction, RoutingRule, Snapshot, Target, Tunnel,
    TunnelPeer, Tuple, VirtualServer,
};
pub use podpath_recording::{
    IfIndex, Mark, NetnsId, ReadError, RouteQuery, Routed, SiteId, TABLE_LOCAL, TABLE_MAIN, Time, Vni,
    device_sysctl, is_link_local,
};

pub struct Reader<R: Read> {
    current: podpath_recording::Reader<R>,
    header: Header,
}

impl Reader<File> {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::new(File::open(path).map_err(ReadError::Io)?)
    }
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self, ReadError> {
        let current = podpath_recording::Reader::new(source)?;
        Ok(Self { header: current.header().clone().into(), current })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Record, ReadError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.current.next()?.map(Into::into))
    }
}

pub struct Writer<W: Write>(podpath_recording::Writer<W>);

impl<W: Write> Writer<W> {
    pub fn new(sink: W, header: &Header) -> io::Result<Self> {
        podpath_recording::Writer::new(sink, &header.clone().into()).map(Self)
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        self.0.write(&record.clone().into())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    pub fn sink_mut(&mut self) -> &mut W {
        self.0.sink_mut()
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.finish()
    }
}
