//! Offsets in BTF that is written here, with the changes that vendors' kernels make to a struct.

use super::*;

/// A name, a type, and an offset in bytes.
type Member<'a> = (&'a str, Id, u32);

/// BTF as it is being written, of a kernel or of a module.
#[derive(Clone, Default)]
struct Draft {
    types: Vec<u32>,
    strings: Vec<u8>,
    /// The length of the kernel's strings, which a module's follow.
    strings_before: usize,
    last: Id,
}

impl Draft {
    fn kernel() -> Self {
        Self { strings: vec![0], ..Self::default() }
    }

    fn module(&self) -> Self {
        Self { strings_before: self.strings.len(), last: self.last, ..Self::default() }
    }

    fn string(&mut self, text: &str) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let offset = self.strings_before + self.strings.len();
        self.strings.extend(text.bytes().chain([0]));
        offset as u32
    }

    fn add(&mut self, name: &str, kind: u8, items: usize, rest: &[u32]) -> Id {
        let name = self.string(name);
        // With the top bit, a member's offset also gives the width of a bit field.
        let flag = u32::from(matches!(kind, STRUCT | UNION)) << 31;
        self.types.extend([name, flag | u32::from(kind) << 24 | items as u32].iter().chain(rest));
        self.last += 1;
        self.last
    }

    fn int(&mut self, size: u32) -> Id {
        self.add("unsigned", INT, 0, &[size, size * 8])
    }

    fn pointer(&mut self, to: Id) -> Id {
        self.add("", PTR, 0, &[to])
    }

    fn record(&mut self, kind: u8, name: &str, size: u32, members: &[Member<'_>]) -> Id {
        let mut rest = vec![size];
        rest.extend(members.iter().flat_map(|&(name, id, offset)| [self.string(name), id, offset * 8]));
        self.add(name, kind, members.len(), &rest)
    }

    /// `sport_at` is 16 in every kernel so far.
    fn conntrack(&mut self, sport_at: u32) {
        let [byte, half, long] = [1, 2, 8].map(|size| self.int(size));
        let address = self.record(UNION, "nf_inet_addr", 16, &[]);
        let src =
            self.record(STRUCT, "", 20, &[("u3", address, 0), ("u", half, sport_at), ("l3num", half, 18)]);
        let dst = self.record(STRUCT, "", 20, &[("u3", address, 0), ("u", half, 16), ("protonum", byte, 18)]);
        let tuple = self.record(STRUCT, "nf_conntrack_tuple", 40, &[("src", src, 0), ("dst", dst, 20)]);
        let hash = self.record(STRUCT, "nf_conntrack_tuple_hash", 56, &[("tuple", tuple, 16)]);
        let hashes = self.add("", ARRAY, 0, &[0, hash, long, 2]);
        self.record(STRUCT, "nf_conn", 256, &[("tuplehash", hashes, 16), ("status", long, 128)]);
    }

    fn bytes(&self) -> Vec<u8> {
        let (types, strings) = (self.types.len() as u32 * 4, self.strings.len() as u32);
        let header = [0x0001_eb9f, 24, 0, types, types, strings];
        let words = header.iter().chain(&self.types).flat_map(|word| word.to_le_bytes());
        words.chain(self.strings.iter().copied()).collect()
    }

    fn read(&self, module: Option<&Self>) -> KernelTypes {
        KernelTypes::read(&self.bytes(), |_| module.map(Self::bytes)).unwrap()
    }
}

/// The layout of a kernel that has only an `sk_buff` with these members.
fn skb(members: impl FnOnce(&mut Draft) -> Vec<Member<'static>>) -> Layout {
    let mut btf = Draft::kernel();
    let members = members(&mut btf);
    btf.record(STRUCT, "sk_buff", 256, &members);
    btf.read(None).layout
}

#[test]
fn a_member_that_is_renamed_or_absent_costs_no_other() {
    let layout = skb(|btf| vec![("len", btf.int(4), 112), ("fwmark", btf.int(4), 164)]);
    assert_eq!(layout, Layout { skb_len: 112, ..Layout::UNKNOWN });
}

#[test]
fn a_member_is_found_in_anonymous_unions_and_structs_but_not_in_named_ones() {
    let layout = skb(|btf| {
        let word = btf.int(4);
        let union = btf.record(UNION, "", 4, &[("reserved_tailroom", word, 0), ("mark", word, 0)]);
        let group = btf.record(STRUCT, "", 64, &[("", union, 36)]);
        let other = btf.record(STRUCT, "", 8, &[("len", word, 4)]);
        let headers = btf.record(UNION, "", 64, &[("headers", group, 0), ("", group, 0)]);
        vec![("private", other, 40), ("", headers, 128)]
    });
    assert_eq!(layout, Layout { skb_mark: 164, ..Layout::UNKNOWN });
}

#[test]
fn typedefs_and_qualifiers_are_seen_through() {
    let layout = skb(|btf| {
        let half = btf.int(2);
        let named = btf.add("__be16", TYPEDEF, 0, &[half]);
        vec![("protocol", btf.add("", CONST, 0, &[named]), 176)]
    });
    assert_eq!(layout.skb_protocol, 176);
}

#[test]
fn a_member_of_another_size_or_a_bit_field_is_not_read() {
    const THREE_BITS_WIDE: u32 = (3 << 24) / 8;
    let layout = skb(|btf| vec![("end", btf.pointer(0), 184), ("mark", btf.int(4), THREE_BITS_WIDE + 164)]);
    assert_eq!(layout, Layout::UNKNOWN);
}

#[test]
fn a_struct_that_contains_itself_ends_the_search() {
    assert_eq!(skb(|btf| vec![("", btf.last + 1, 0)]), Layout::UNKNOWN);
}

#[test]
fn conntrack_is_found_in_the_kernel_or_in_its_module_and_otherwise_never_followed() {
    let mut unqualified = Draft::kernel();
    let long = unqualified.int(8);
    unqualified.record(STRUCT, "sk_buff", 256, &[("_nfct", long, 104)]);
    let with_conntrack = |mut btf: Draft, sport_at| {
        btf.conntrack(sport_at);
        btf
    };
    let whole = Layout { skb_nfct: 104, ct_original: 32, ct_reply: 88, ct_status: 128, ..Layout::UNKNOWN };
    assert_eq!(with_conntrack(unqualified.clone(), 16).read(None).layout, whole);
    assert_eq!(unqualified.read(Some(&with_conntrack(unqualified.module(), 16))).layout, whole);
    assert_eq!(unqualified.read(None).layout, Layout::UNKNOWN);
    assert_eq!(with_conntrack(unqualified, 14).read(None).layout, Layout::UNKNOWN);
}

#[test]
fn drop_reasons_are_named_only_where_the_tracepoint_gives_one() {
    let reasons = |arguments: usize| {
        let mut btf = Draft::kernel();
        let (pointer, name) = (btf.pointer(0), btf.string("SKB_DROP_REASON_NO_SOCKET"));
        let reason = btf.add("skb_drop_reason", ENUM, 1, &[4, name, 3]);
        let prototype = [0, 0, pointer, 0, pointer, 0, pointer, 0, reason];
        let function = btf.add("", FUNC_PROTO, arguments, &prototype[..=2 * arguments]);
        let function = btf.pointer(function);
        btf.add("btf_trace_kfree_skb", TYPEDEF, 0, &[function]);
        btf.read(None).drop_reasons
    };
    assert_eq!(reasons(4), [(3, "NO_SOCKET".into())].into());
    assert_eq!(reasons(3), [].into());
}

#[test]
fn btf_that_is_cut_short_is_an_error() {
    let mut btf = Draft::kernel();
    btf.conntrack(16);
    let bytes = btf.bytes();
    for length in [0, 10, 24, 100] {
        assert!(KernelTypes::read(&bytes[..length], |_| None).is_err(), "{length} bytes");
    }
}

#[test]
fn btf_with_any_byte_changed_is_read_or_refused() {
    let mut btf = Draft::kernel();
    btf.conntrack(16);
    let whole = btf.bytes();
    let changes = (0..whole.len()).flat_map(|at| [0, 4, 0x7f, 0xff].map(|byte| (at, byte)));
    let errors = changes.filter_map(|(at, byte)| {
        let mut bytes = whole.clone();
        bytes[at] = byte;
        KernelTypes::read(&bytes, |_| Some(bytes.clone())).err().map(|error| error.to_string())
    });
    let errors: Vec<_> = errors.collect();
    for said in ["not BTF", "cut short", "kind 127"] {
        assert!(errors.iter().any(|error| error.contains(said)), "{said}");
    }
}

#[test]
fn aya_finds_the_same_ids_in_the_sketch_as_in_the_whole() {
    use aya_obj::btf::BtfKind;

    let mut btf = Draft::kernel();
    btf.conntrack(16);
    let function = btf.add("", FUNC_PROTO, 0, &[0]);
    btf.add("nf_hook_slow", FUNC, 0, &[function]);
    let pointer = btf.pointer(function);
    btf.add("btf_trace_kfree_skb_list", TYPEDEF, 0, &[pointer]);
    btf.add("btf_trace_kfree_skb", TYPEDEF, 0, &[pointer]);
    let whole = aya::Btf::parse(&btf.bytes(), aya::Endianness::default()).unwrap();
    let ids = |btf: &aya::Btf| {
        [
            ("nf_hook_slow", BtfKind::Func),
            ("btf_trace_kfree_skb", BtfKind::Typedef),
            ("btf_trace_net_dev_queue", BtfKind::Typedef),
        ]
        .map(|(name, kind)| btf.id_by_type_name_kind(name, kind).ok())
    };
    assert_eq!(ids(&whole), [Some(function + 1), Some(btf.last), None]);
    assert_eq!(ids(&btf.read(None).for_aya().unwrap()), ids(&whole));
}

#[test]
fn every_drop_reason_of_the_running_kernel_is_explained() {
    /// The values of the two enums that name no reason.
    const MARKERS: [&str; 8] = [
        "SKB_NOT_DROPPED_YET",
        "SKB_CONSUMED",
        "NOT_SPECIFIED",
        "MAX",
        "SUBSYS_MASK",
        "QDISC_DROP_UNSPEC",
        "__QDISC_DROP_REASON",
        "QDISC_DROP_MAX",
    ];
    let vmlinux = std::fs::read("/sys/kernel/btf/vmlinux").expect("this test needs a kernel with BTF");
    let reasons = KernelTypes::read(&vmlinux, |_| None).unwrap().drop_reasons;
    assert!(reasons.values().any(|name| name == "NO_SOCKET"), "this test needs a kernel with drop reasons");
    let is_missing = |name: &&String| {
        !MARKERS.contains(&name.as_str()) && podpath_recording::DropReason::named(name).is_none()
    };
    let missing: Vec<_> = reasons.values().filter(is_missing).collect();
    assert!(missing.is_empty(), "add these to tracer/recording/src/drop_reason/table.rs: {missing:?}");
}
