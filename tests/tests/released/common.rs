//! The released items of `podpath_common`.

use std::fmt::Debug;

use podpath_common::{
    ABSENT, Access, BURST, Class, Column, Kind, Layout, Lost, MAX_HEADERS, REFILL_MS, Rate, RawEvent, Role,
    Settings, Sieve, SiteName, Tables, Tuple, Verdict, Walk, Window, mix,
};

constants! {
    ABSENT: u32 = u32::MAX;
    BURST: u32;
    Kind::ALL: [Kind; 5];
    Layout::UNKNOWN: Layout;
    Lost::ALL: [Lost; 4];
    MAX_HEADERS: usize = 256;
    REFILL_MS: u32;
    Rate::POINT: Rate;
    Rate::CROWDED: Rate;
    Settings::UNSET: Settings;
    Sieve::EMPTY: Sieve;
    Tables::EMPTY: Tables;
    Tuple::IPV4: u16 = 2;
    Tuple::IPV6: u16 = 10;
    Verdict::ALL: [Verdict; 3];
    Walk::MAX_LAYERS: usize = 5;
}

structs! {
    Layout {
        skb_protocol: u32, skb_data: u32, skb_len: u32, skb_data_len: u32, skb_head: u32,
        skb_network_header: u32, skb_nfct: u32, skb_mac_header: u32, skb_end: u32, skb_dev: u32,
        skb_sk: u32, skb_dst: u32, skb_iif: u32, skb_mark: u32, shared_gso_size: u32, dev_ifindex: u32,
        dev_net: u32, net_inum: u32, dst_dev: u32, sock_net: u32, ct_original: u32, ct_reply: u32,
        ct_status: u32, hook_number: u32, hook_family: u32, hook_net: u32, regs_first: u32,
        regs_second: u32, regs_result: u32,
    }
    RawEvent {
        time: u64, location: u64, reason: u32, netns: u32, device: u32, input_device: u32,
        route_device: u32, mark: u32, length: u32, skipped: u32, ct_status: u32, gso_size: u16,
        ct_info: u8, has_ct: u8, kind: u32, hook: u16, verdict: u16, ct_tuples: [Tuple; 2],
    }
    Settings {
        layout: Layout, access: Access, netns: u32, ring_bytes: u32, drop_reasons: u32, names_sites: u32,
    }
    Tables {
        to: u64, from: u64, ports: u64, vxlan: u64, proto: Column, port: [Column; 2], v4: [Column; 4],
        v6: [Column; 16],
    }
    Tuple {
        src: [u32; 4], sport: u16, family: u16, dst: [u32; 4], dport: u16, proto: u8, direction: u8,
    }
    Window { 0: [u8; 296] }
}

fields! {
    Walk {
        end: usize, key: u64, tuple: Tuple, class: Class, has_ports: bool, blind: bool, cut_short: bool,
    }
}

enums! {
    Access { Helper, Fields, Packet }
    Class { Ordinary, Syn, Fin, Reset, IcmpError }
    Kind { Receive, Transmit, Drop, HookEntry, HookVerdict }
    Lost { RingFull, Recursion, Unreadable, Flood }
    Role { FirstHalf, SecondHalf, Port }
    Verdict { Accept, Drop, Stolen }
}

traits! {
    Access: Copy, Debug, Ord, Send, Sync;
    Class: Copy, Debug, Default, Eq, Send, Sync;
    Kind: Copy, Debug, Eq, Send, Sync;
    Layout: Copy, Debug, Eq, Send, Sync;
    Lost: Copy, Debug, Eq, Send, Sync;
    Rate: Copy, Send, Sync;
    RawEvent: Copy, Debug, Default, Send, Sync;
    Role: Copy, Send, Sync;
    Settings: Copy, Debug, Send, Sync;
    Sieve: Copy, Send, Sync;
    Tables: Copy, Send, Sync;
    Tuple: Copy, Debug, Default, Eq, Send, Sync;
    Verdict: Copy, Debug, Eq, Send, Sync;
    Walk: Default, Send, Sync;
    Window: Send, Sync;
}

functions! {
    const fn Window(value: [u8; 296]) -> Window;
    fn mix(key: u64, value: u64) -> u64;
}

methods! {
    Rate { fn take(this: Rate, full_at: u64, now: u64) -> Option<u64>; }
    Sieve {
        fn allow(this: &mut Sieve, role: Role, names_port: bool, value: u16);
        fn allow_at_either_end(this: &mut Sieve, port: u16);
        fn add_vxlan(this: &mut Sieve, port: u16);
        fn passes(this: &Sieve, src: u32, dst: u32, sport: u16, dport: u16) -> bool;
        fn is_vxlan(this: &Sieve, port: u16) -> bool;
    }
    Tables {
        fn by_v4(this: &Tables, address: u32) -> u64;
        fn by_v6(this: &Tables, address: [u32; 4]) -> u64;
        fn is_vxlan(this: &Tables, port: u16) -> bool;
        fn admits(this: &Tables, src: u64, dst: u64, proto: u8, ports: Option<(u16, u16)>) -> bool;
        fn matches(this: &Tables, tuple: &Tuple, has_ports: bool) -> bool;
    }
    Tuple {
        fn pair_key(this: &Tuple) -> u64;
        fn flow_key(this: &Tuple) -> u64;
        fn directed_key(this: &Tuple) -> u64;
    }
    Walk {
        fn start(this: &mut Walk, version: u8, available: usize);
        fn has_more(this: &Walk) -> bool;
        fn step(this: &mut Walk, window: &Window, tables: &Tables) -> bool;
    }
}

const _: fn(Column) -> [u64; 256] = |column| column;
const _: fn(SiteName) -> [u8; 64] = |name| name;
const _: () = assert!(Role::FirstHalf as u8 == 0 && Role::SecondHalf as u8 == 2 && Role::Port as u8 == 4);

mod proto {
    use podpath_common::proto::{
        AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ICMP, ICMPV6, IPIP, IPV6, ROUTING, SCTP,
        TCP, UDP, is_extension, is_icmp,
    };

    constants! {
        AUTHENTICATION: u8 = 51;
        DESTINATION_OPTIONS: u8 = 60;
        FRAGMENT: u8 = 44;
        HOP_BY_HOP: u8 = 0;
        ICMP: u8 = 1;
        ICMPV6: u8 = 58;
        IPIP: u8 = 4;
        IPV6: u8 = 41;
        ROUTING: u8 = 43;
        SCTP: u8 = 132;
        TCP: u8 = 6;
        UDP: u8 = 17;
    }

    functions! {
        fn is_extension(number: u8) -> bool;
        fn is_icmp(number: u8) -> bool;
    }
}
