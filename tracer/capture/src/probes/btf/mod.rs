//! Asks the running kernel's BTF where its fields are and what it can do. Rust probes get no CO-RE
//! relocations, and versions say nothing on a kernel with backports.

mod table;

use std::collections::BTreeMap;

use podpath_common::{ABSENT, Layout};

use self::table::kind::*;
use self::table::{Id, Table, Target, Type};

pub const RECEIVE: &str = "netif_receive_skb";
pub const SEND: &str = "net_dev_queue";
pub const DROP: &str = "kfree_skb";
pub const HOOK_FUNCTION: &str = "nf_hook_slow";

/// Real structs nest a few levels deep. This only ends a loop in broken BTF.
const MAX_DEPTH: usize = 16;
const POINTER: usize = size_of::<u64>();

/// All that is needed of the kernel's BTF, which is too large to keep.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelTypes {
    pub layout: Layout,
    /// Empty where `kfree_skb` gives no reason.
    pub drop_reasons: BTreeMap<u32, String>,
    pub has_ring_buffer: bool,
    pub has_snprintf: bool,
    /// `nf_hook_slow` has the arguments that the probes expect.
    pub has_hook_function: bool,
    /// Those of the tracepoints and the hook function that this kernel has.
    targets: Vec<Target>,
}

impl KernelTypes {
    /// `module` gives a module's own BTF. It is asked only for what the kernel's lacks.
    pub fn read(vmlinux: &[u8], module: impl Fn(&str) -> Option<Vec<u8>>) -> Result<Self, table::Error> {
        let btf = Table::index(vmlinux, None)?;
        let types = Types(&btf);
        let mut layout = types.layout();
        let conntrack = types
            .conntrack()
            .or_else(|| Types(&Table::index(&module("nf_conntrack")?, Some(&btf)).ok()?).conntrack());
        match conntrack {
            Some(offsets) => [layout.ct_original, layout.ct_reply, layout.ct_status] = offsets,
            None => layout.skb_nfct = ABSENT,
        }
        let hook_function = types.target(FUNC, HOOK_FUNCTION.into());
        let hook_parameters = hook_function.as_ref().and_then(|it| types.parameters(btf.get(it.id)?));
        let tracepoints =
            [RECEIVE, SEND, DROP].map(|name| types.target(TYPEDEF, format!("btf_trace_{name}")));
        Ok(Self {
            layout,
            drop_reasons: types.drop_reasons().unwrap_or_default(),
            has_ring_buffer: types.has_enumerator("bpf_map_type", "BPF_MAP_TYPE_RINGBUF"),
            has_snprintf: btf.named(FUNC, "bpf_snprintf").next().is_some(),
            has_hook_function: hook_parameters.is_some_and(|types| types.len() == 4),
            targets: tracepoints.into_iter().chain([hook_function]).flatten().collect(),
        })
    }

    /// aya takes the id of what a program attaches to only from BTF that it has parsed. This has those ids, and is
    /// much quicker to parse than the kernel's.
    pub fn for_aya(&self) -> Result<aya::Btf, aya::BtfError> {
        aya::Btf::parse(&table::stub_btf(&self.targets), aya::Endianness::default())
    }
}

#[derive(Clone, Copy)]
struct Types<'a>(&'a Table<'a>);

impl<'a> Types<'a> {
    fn layout(self) -> Layout {
        let at = |path: &str, size| self.offset(path, size).unwrap_or(ABSENT);
        // x86-64's names, then arm64's.
        let register = |named, numbered| self.offset(named, POINTER).unwrap_or_else(|| at(numbered, POINTER));
        let mut layout = Layout {
            skb_protocol: at("sk_buff.protocol", 2),
            skb_data: at("sk_buff.data", POINTER),
            skb_len: at("sk_buff.len", 4),
            skb_data_len: at("sk_buff.data_len", 4),
            skb_head: at("sk_buff.head", POINTER),
            skb_network_header: at("sk_buff.network_header", 2),
            skb_nfct: at("sk_buff._nfct", POINTER),
            skb_mac_header: at("sk_buff.mac_header", 2),
            skb_end: at("sk_buff.end", 4),
            skb_dev: at("sk_buff.dev", POINTER),
            skb_sk: at("sk_buff.sk", POINTER),
            skb_dst: at("sk_buff._skb_refdst", POINTER),
            skb_iif: at("sk_buff.skb_iif", 4),
            skb_mark: at("sk_buff.mark", 4),
            shared_gso_size: at("skb_shared_info.gso_size", 2),
            dev_ifindex: at("net_device.ifindex", 4),
            dev_net: at("net_device.nd_net.net", POINTER),
            net_inum: at("net.ns.inum", 4),
            dst_dev: at("dst_entry.dev", POINTER),
            sock_net: at("sock.__sk_common.skc_net.net", POINTER),
            // It has been four bytes and one. The probes read the low byte.
            hook_number: self.offset("nf_hook_state.hook", 1).unwrap_or_else(|| at("nf_hook_state.hook", 4)),
            hook_family: at("nf_hook_state.pf", 1),
            hook_net: at("nf_hook_state.net", POINTER),
            regs_first: register("pt_regs.di", "pt_regs.regs.0"),
            regs_second: register("pt_regs.si", "pt_regs.regs.1"),
            regs_result: register("pt_regs.ax", "pt_regs.regs.0"),
            ..Layout::UNKNOWN
        };
        // The probes check one offset of each chain.
        if [layout.skb_dev, layout.dev_net].contains(&ABSENT) {
            layout.net_inum = ABSENT;
        }
        if [layout.skb_head, layout.skb_end].contains(&ABSENT) {
            layout.shared_gso_size = ABSENT;
        }
        layout
    }

    /// The two tuples and the status, if a tuple has the layout that the probes copy it by.
    fn conntrack(self) -> Option<[u32; 3]> {
        use podpath_common::Tuple;
        use std::mem::offset_of;

        let tuple = |field: &str, size| self.offset(&format!("nf_conntrack_tuple.{field}"), size);
        let is_as_expected = [
            ("src.u3", 16, offset_of!(Tuple, src)),
            ("src.u", 2, offset_of!(Tuple, sport)),
            ("src.l3num", 2, offset_of!(Tuple, family)),
            ("dst.u3", 16, offset_of!(Tuple, dst)),
            ("dst.u", 2, offset_of!(Tuple, dport)),
            ("dst.protonum", 1, offset_of!(Tuple, proto)),
        ]
        .into_iter()
        .all(|(field, size, offset)| tuple(field, size) == u32::try_from(offset).ok());
        is_as_expected.then_some([
            self.offset("nf_conn.tuplehash.0.tuple", size_of::<Tuple>())?,
            self.offset("nf_conn.tuplehash.1.tuple", size_of::<Tuple>())?,
            self.offset("nf_conn.status", POINTER)?,
        ])
    }

    /// Of a path such as `struct.member.3.member`, if what it leads to has this size.
    fn offset(self, path: &str, size: usize) -> Option<u32> {
        let (name, steps) = path.split_once('.')?;
        let follow = |outer: Type<'a>| {
            let (offset, found) = steps.split('.').try_fold((0, outer), |(base, outer), step| {
                let (offset, inner) = self.member(outer, step, 0)?;
                Some((base + offset, inner))
            })?;
            (size_of_type(found)? == size).then(|| u32::try_from(offset).ok())?
        };
        self.0.named(STRUCT, name).find_map(follow)
    }

    /// Looks through anonymous structs and unions, as C does.
    fn member(self, outer: Type<'a>, name: &str, depth: usize) -> Option<(usize, Type<'a>)> {
        match outer.kind {
            ARRAY => {
                let [element, _, length] = outer.items().next()?;
                let index = name.parse().ok().filter(|&index: &u32| index < length)?;
                let element = self.unqualified(element)?;
                Some((index as usize * size_of_type(element)?, element))
            }
            STRUCT | UNION if depth < MAX_DEPTH => {
                let mut whole = outer.items().filter(|&[_, _, bits]| !outer.flag || bits >> 24 == 0);
                whole.find_map(|[own, id, bits]| {
                    let offset = bits as usize / 8;
                    match self.0.string(own) {
                        "" => {
                            let (inner, found) = self.member(self.unqualified(id)?, name, depth + 1)?;
                            Some((offset + inner, found))
                        }
                        own if own == name => Some((offset, self.unqualified(id)?)),
                        _ => None,
                    }
                })
            }
            _ => None,
        }
    }

    /// Without typedefs and qualifiers.
    fn unqualified(self, id: Id) -> Option<Type<'a>> {
        let chain = std::iter::successors(self.0.get(id), |found| self.0.get(found.size_or_type));
        chain
            .take(MAX_DEPTH)
            .find(|found| ![TYPEDEF, VOLATILE, CONST, RESTRICT, TYPE_TAG].contains(&found.kind))
    }

    /// Of a function, or of a typedef for a pointer to one.
    fn parameters(self, of: Type<'a>) -> Option<Vec<Type<'a>>> {
        let referred = self.unqualified(of.size_or_type)?;
        let function = if referred.kind == PTR { self.unqualified(referred.size_or_type)? } else { referred };
        (function.kind == FUNC_PROTO)
            .then(|| function.items().map(|[_, id]| self.unqualified(id)).collect())?
    }

    fn enumerators(self, of: Type<'a>) -> impl Iterator<Item = (u32, &'a str)> {
        of.items().map(move |[name, value]| (value, self.0.string(name)))
    }

    fn has_enumerator(self, name: &str, wanted: &str) -> bool {
        self.0.named(ENUM, name).flat_map(|found| self.enumerators(found)).any(|(_, name)| name == wanted)
    }

    fn drop_reasons(self) -> Option<BTreeMap<u32, String>> {
        let tracepoint = self.0.named(TYPEDEF, "btf_trace_kfree_skb").next()?;
        // The tracepoint's arguments follow a pointer to its own data.
        let core = self.parameters(tracepoint)?.into_iter().nth(3).filter(|found| found.kind == ENUM)?;
        // Subsystems number their reasons above the core's, which wins where both have a name.
        let all =
            self.0.named(ENUM, "qdisc_drop_reason").chain([core]).flat_map(|found| self.enumerators(found));
        Some(all.map(|(number, name)| (number, name.replacen("SKB_DROP_REASON_", "", 1))).collect())
    }

    fn target(self, kind: u8, name: String) -> Option<Target> {
        let id = self.0.named(kind, &name).next()?.id;
        Some(Target { id, kind, name })
    }
}

fn size_of_type(of: Type<'_>) -> Option<usize> {
    match of.kind {
        INT | ENUM | STRUCT | UNION => Some(of.size_or_type as usize),
        PTR => Some(POINTER),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
