//! Converts between version 1's types and the current ones, by moving their fields.

use std::sync::Arc;

use super::additions::derive_sections;
use crate::{Dump, Event, Firewall, Header, Link, Record, Snapshot, v1};

/// For a type that has the same fields on both sides.
macro_rules! same_fields {
    ($name:ident { $($field:ident),* $(,)? }) => {
        impl From<v1::$name> for $name {
            #[inline]
            fn from(v1::$name { $($field),* }: v1::$name) -> Self {
                Self { $($field),* }
            }
        }

        impl From<$name> for v1::$name {
            #[inline]
            fn from($name { $($field),* }: $name) -> Self {
                Self { $($field),* }
            }
        }
    };
}

same_fields!(Header {
    id,
    podpath,
    node,
    kernel,
    started,
    ready,
    filter,
    budget,
    features,
    failures_only,
    limits
});
same_fields!(Event {
    time,
    kind,
    netns,
    device,
    input_device,
    route_device,
    mark,
    length,
    gso_size,
    conntrack,
    untracked,
    skipped,
    headers
});
same_fields!(Link {
    index,
    name,
    kind,
    loopback,
    up,
    carrier,
    mtu,
    mac,
    master,
    lower,
    to_pod,
    tunnel,
    driver,
    offloads,
    programs
});

impl From<v1::Firewall> for Firewall {
    fn from(v1::Firewall { dumps, unread }: v1::Firewall) -> Self {
        let dump = |v1::Dump { source, text }| Dump { source, text: text.into() };
        Self { dumps: dumps.into_iter().map(dump).collect(), unread }
    }
}

impl From<Firewall> for v1::Firewall {
    fn from(Firewall { dumps, unread }: Firewall) -> Self {
        let dump = |Dump { source, text }| v1::Dump { source, text: text.printed() };
        Self { dumps: dumps.into_iter().map(dump).collect(), unread }
    }
}

impl From<v1::Snapshot> for Snapshot {
    fn from(stored: v1::Snapshot) -> Self {
        Self {
            sections: derive_sections(&stored),
            time: stored.time,
            finished: stored.finished,
            netns: stored.netns,
            host_device: stored.host_device,
            links: stored.links.into_iter().map(Into::into).collect(),
            addresses: stored.addresses,
            routes: stored.routes,
            routing_rules: stored.routing_rules,
            sysctls: stored.sysctls,
            neighbours: stored.neighbours,
            fdb: stored.fdb,
            counters: stored.counters,
            listeners: stored.listeners,
            virtual_servers: stored.virtual_servers,
            firewall: stored.firewall.map(Into::into),
            gaps: stored.gaps,
            ..Self::default()
        }
    }
}

impl From<Snapshot> for v1::Snapshot {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            time: snapshot.time,
            finished: snapshot.finished,
            netns: snapshot.netns,
            host_device: snapshot.host_device,
            links: snapshot.links.into_iter().map(Into::into).collect(),
            addresses: snapshot.addresses,
            routes: snapshot.routes,
            routing_rules: snapshot.routing_rules,
            sysctls: snapshot.sysctls,
            neighbours: snapshot.neighbours,
            fdb: snapshot.fdb,
            counters: snapshot.counters,
            listeners: snapshot.listeners,
            virtual_servers: snapshot.virtual_servers,
            firewall: snapshot.firewall.map(Into::into),
            gaps: snapshot.gaps,
        }
    }
}

impl From<v1::Record> for Record {
    fn from(stored: v1::Record) -> Self {
        match stored {
            v1::Record::Event(event) => Self::Event(event.into()),
            v1::Record::DropSite(site) => Self::DropSite(site),
            v1::Record::Snapshot(snapshot) => Self::Snapshot(Arc::new(Arc::unwrap_or_clone(snapshot).into())),
            v1::Record::Loss(loss) => Self::Loss(loss),
            v1::Record::Tick { time } => Self::Tick { time },
            v1::Record::End(end) => Self::End(end),
        }
    }
}

impl From<Record> for v1::Record {
    fn from(record: Record) -> Self {
        match record {
            Record::Event(event) => Self::Event(event.into()),
            Record::DropSite(site) => Self::DropSite(site),
            Record::Snapshot(snapshot) => Self::Snapshot(Arc::new(Arc::unwrap_or_clone(snapshot).into())),
            Record::Loss(loss) => Self::Loss(loss),
            Record::Tick { time } => Self::Tick { time },
            Record::End(end) => Self::End(end),
        }
    }
}
