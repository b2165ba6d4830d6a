//! Asks the running kernel's BTF where its fields are and what it can do. Rust probes get no CO-RE
//! relocations, and versions say nothing on a kernel with backports.

use std::collections::BTreeMap;

use btf_rs::{Btf, BtfType, Type};
use podpath_common::{ABSENT, Layout};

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
}

impl KernelTypes {
    /// `module` gives a module's own BTF. It is asked only for what the kernel's lacks.
    pub fn read(vmlinux: &[u8], module: impl Fn(&str) -> Option<Vec<u8>>) -> btf_rs::Result<Self> {
        let btf = Btf::from_bytes(vmlinux)?;
        let types = Types(&btf);
        let mut layout = types.layout();
        let conntrack = types
            .conntrack()
            .or_else(|| Types(&Btf::from_split_bytes(&module("nf_conntrack")?, &btf).ok()?).conntrack());
        match conntrack {
            Some(offsets) => [layout.ct_original, layout.ct_reply, layout.ct_status] = offsets,
            None => layout.skb_nfct = ABSENT,
        }
        Ok(Self {
            layout,
            drop_reasons: types.drop_reasons().unwrap_or_default(),
            has_ring_buffer: types.has_enumerator("bpf_map_type", "BPF_MAP_TYPE_RINGBUF"),
            has_snprintf: types.parameters("bpf_snprintf").is_some(),
            has_hook_function: types.parameters("nf_hook_slow").is_some_and(|types| types.len() == 4),
        })
    }
}

#[derive(Clone, Copy)]
struct Types<'a>(&'a Btf);

impl Types<'_> {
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
        let follow = |outer: Type| {
            let (offset, found) = steps.split('.').try_fold((0, outer), |(base, outer), step| {
                let (offset, inner) = self.member(&outer, step, 0)?;
                Some((base + offset, inner))
            })?;
            (self.size(&found)? == size).then(|| u32::try_from(offset).ok())?
        };
        self.named(name).filter(|found| matches!(found, Type::Struct(_))).find_map(follow)
    }

    /// Looks through anonymous structs and unions, as C does.
    fn member(self, outer: &Type, name: &str, depth: usize) -> Option<(usize, Type)> {
        match outer {
            Type::Array(array) => {
                let index = name.parse().ok().filter(|&index: &usize| index < array.len())?;
                let element = self.type_of(array)?;
                Some((index * self.size(&element)?, element))
            }
            Type::Struct(outer) | Type::Union(outer) if depth < MAX_DEPTH => {
                let whole = outer.members.iter().filter(|member| member.bitfield_size().unwrap_or(0) == 0);
                whole.into_iter().find_map(|member| {
                    let offset = member.bit_offset() as usize / 8;
                    match self.name(member).as_str() {
                        "" => {
                            let (inner, found) = self.member(&self.type_of(member)?, name, depth + 1)?;
                            Some((offset + inner, found))
                        }
                        own if own == name => Some((offset, self.type_of(member)?)),
                        _ => None,
                    }
                })
            }
            _ => None,
        }
    }

    /// Without typedefs and qualifiers.
    fn type_of(self, item: &dyn BtfType) -> Option<Type> {
        self.0.chained_type_iter(item).take(MAX_DEPTH).find(|found| {
            use Type::{Const, Restrict, TypeTag, Typedef, Volatile};
            !matches!(found, Typedef(_) | Volatile(_) | Const(_) | Restrict(_) | TypeTag(_))
        })
    }

    fn size(self, of: &Type) -> Option<usize> {
        match of {
            Type::Int(int) => Some(int.size()),
            Type::Enum(enumeration) => Some(enumeration.size()),
            Type::Struct(fields) | Type::Union(fields) => Some(fields.size()),
            Type::Ptr(_) => Some(POINTER),
            _ => None,
        }
    }

    fn name(self, item: &dyn BtfType) -> String {
        self.0.resolve_name(item).unwrap_or_default()
    }

    fn named(self, name: &str) -> impl Iterator<Item = Type> + use<> {
        self.0.resolve_types_by_name(name).unwrap_or_default().into_iter()
    }

    /// Of a function, or of a typedef for a pointer to one.
    fn parameters(self, name: &str) -> Option<Vec<Type>> {
        self.named(name).find_map(|found| {
            self.0.chained_type_iter(found.as_btf_type()?).take(MAX_DEPTH).find_map(|next| match next {
                Type::FuncProto(function) => {
                    function.parameters.iter().map(|parameter| self.type_of(parameter)).collect()
                }
                _ => None,
            })
        })
    }

    fn enumerators(self, of: &Type) -> Vec<(u32, String)> {
        let Type::Enum(enumeration) = of else { return Vec::new() };
        enumeration.members.iter().map(|member| (member.val(), self.name(member))).collect()
    }

    fn has_enumerator(self, name: &str, wanted: &str) -> bool {
        self.named(name).flat_map(|found| self.enumerators(&found)).any(|(_, name)| name == wanted)
    }

    fn drop_reasons(self) -> Option<BTreeMap<u32, String>> {
        // The tracepoint's arguments follow a pointer to its own data.
        let core = self.parameters("btf_trace_kfree_skb")?.into_iter().nth(3)?;
        let Type::Enum(_) = core else { return None };
        // Subsystems number their reasons above the core's, which wins where both have a name.
        let all = self.named("qdisc_drop_reason").chain([core]).flat_map(|found| self.enumerators(&found));
        Some(all.map(|(number, name)| (number, name.replacen("SKB_DROP_REASON_", "", 1))).collect())
    }
}

#[cfg(test)]
mod tests;
