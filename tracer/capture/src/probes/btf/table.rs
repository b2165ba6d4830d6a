//! BTF, read in place. A kernel has some 150,000 types, of which a trace needs a few dozen; the crates that read BTF
//! decode them all, which takes longer than the rest of a trace's start.

use std::ffi::CStr;

pub type Id = u32;

const MAGIC: u16 = 0xeb9f;
const WORD: usize = size_of::<u32>();
/// Each type starts with its name, its kind and count, and its size or the type that it refers to.
const HEAD_WORDS: usize = 3;

pub mod kind {
    pub const INT: u8 = 1;
    pub const PTR: u8 = 2;
    pub const ARRAY: u8 = 3;
    pub const STRUCT: u8 = 4;
    pub const UNION: u8 = 5;
    pub const ENUM: u8 = 6;
    pub const FWD: u8 = 7;
    pub const TYPEDEF: u8 = 8;
    pub const VOLATILE: u8 = 9;
    pub const CONST: u8 = 10;
    pub const RESTRICT: u8 = 11;
    pub const FUNC: u8 = 12;
    pub const FUNC_PROTO: u8 = 13;
    pub const VAR: u8 = 14;
    pub const DATASEC: u8 = 15;
    pub const FLOAT: u8 = 16;
    pub const DECL_TAG: u8 = 17;
    pub const TYPE_TAG: u8 = 18;
    pub const ENUM64: u8 = 19;
    pub(super) const COUNT: usize = 20;
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not BTF")]
    NotBtf,
    #[error("it is cut short")]
    CutShort,
    #[error("it has a type of kind {0}, which this podpath does not know")]
    UnknownKind(u8),
}

type Words<'a> = &'a [[u8; WORD]];

/// The types of a kernel, or of a module and its kernel.
pub struct Table<'a> {
    kernel: Option<&'a Table<'a>>,
    words: Words<'a>,
    strings: &'a [u8],
    /// Where in `words` each type starts.
    starts: Vec<u32>,
    /// For each kind, the names and ids of the types that have a name.
    names: [Vec<(u32, Id)>; kind::COUNT],
}

#[derive(Clone, Copy)]
pub struct Type<'a> {
    pub id: Id,
    pub kind: u8,
    /// Its size, or the type that it refers to, as the kind has it.
    pub size_or_type: u32,
    /// In a struct or a union, it says that a member's offset also gives the width of a bit field.
    pub flag: bool,
    /// What follows the head: members, enumerators or parameters.
    rest: Words<'a>,
}

impl Type<'_> {
    /// What follows the head, as items of `N` words.
    pub fn items<const N: usize>(self) -> impl Iterator<Item = [u32; N]> {
        self.rest.as_chunks::<N>().0.iter().map(|item| item.map(u32::from_ne_bytes))
    }
}

impl<'a> Table<'a> {
    /// A module's ids and strings go on where those of its `kernel` end.
    pub fn index(bytes: &'a [u8], kernel: Option<&'a Self>) -> Result<Self, Error> {
        let header: &[_; 6] = bytes.as_chunks::<WORD>().0.first_chunk().ok_or(Error::CutShort)?;
        let [_, length, types_at, types, strings_at, strings] =
            header.map(|word| u32::from_ne_bytes(word) as usize);
        if !bytes.starts_with(&MAGIC.to_ne_bytes()) {
            return Err(Error::NotBtf);
        }
        let section =
            |at: usize, size: usize| bytes.get(length + at..length + at + size).ok_or(Error::CutShort);
        let (words, strings) = (section(types_at, types)?.as_chunks().0, section(strings_at, strings)?);
        let mut table = Self { kernel, words, strings, starts: Vec::new(), names: Default::default() };
        let (mut start, mut id) = (0, table.first_id());
        while start < words.len() {
            let found = table.decode(id, start)?;
            let name = u32::from_ne_bytes(words[start]);
            if name != 0 {
                table.names[usize::from(found.kind)].push((name, id));
            }
            table.starts.push(start as u32);
            (start, id) = (start + HEAD_WORDS + found.rest.len(), id + 1);
        }
        Ok(table)
    }

    pub fn get(&self, id: Id) -> Option<Type<'a>> {
        match id.checked_sub(self.first_id()) {
            Some(index) => self.decode(id, *self.starts.get(index as usize)? as usize).ok(),
            None => self.kernel?.get(id),
        }
    }

    /// A module's own come first.
    pub fn named(&self, kind: u8, name: &str) -> impl Iterator<Item = Type<'a>> {
        let all = [Some(self), self.kernel].into_iter().flatten();
        let all = all.flat_map(move |table| &table.names[usize::from(kind)]);
        all.filter(move |&&(at, _)| self.is_string(at, name)).filter_map(|&(_, id)| self.get(id))
    }

    pub fn string(&self, at: u32) -> &'a str {
        let found = CStr::from_bytes_until_nul(self.strings_from(at));
        found.ok().and_then(|text| text.to_str().ok()).unwrap_or_default()
    }

    /// It reads no more than a byte of most strings.
    fn is_string(&self, at: u32, wanted: &str) -> bool {
        let strings = self.strings_from(at);
        strings.get(wanted.len()) == Some(&0) && strings.starts_with(wanted.as_bytes())
    }

    fn strings_from(&self, at: u32) -> &'a [u8] {
        let kernels = self.kernel.map_or(&[][..], |kernel| kernel.strings);
        match (at as usize).checked_sub(kernels.len()) {
            Some(own) => self.strings.get(own..).unwrap_or_default(),
            None => &kernels[at as usize..],
        }
    }

    /// Id 0 is `void`, and has no entry.
    fn first_id(&self) -> Id {
        1 + self.kernel.map_or(0, |kernel| kernel.starts.len() as Id)
    }

    fn decode(&self, id: Id, start: usize) -> Result<Type<'a>, Error> {
        use kind::*;

        let [_, info, size_or_type, rest @ ..] = &self.words[start..] else { return Err(Error::CutShort) };
        let info = u32::from_ne_bytes(*info);
        let (flag, kind, count) = (info >> 31 == 1, (info >> 24) as u8 & 0x7f, info as usize & 0xff_ffff);
        let length = match kind {
            PTR | FWD | TYPEDEF | VOLATILE | CONST | RESTRICT | FUNC | FLOAT | TYPE_TAG => 0,
            INT | VAR | DECL_TAG => 1,
            ARRAY => 3,
            ENUM | FUNC_PROTO => 2 * count,
            STRUCT | UNION | DATASEC | ENUM64 => 3 * count,
            unknown => return Err(Error::UnknownKind(unknown)),
        };
        let rest = rest.get(..length).ok_or(Error::CutShort)?;
        Ok(Type { id, kind, size_or_type: u32::from_ne_bytes(*size_or_type), flag, rest })
    }
}

/// A name for a program to attach to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub id: Id,
    pub kind: u8,
    pub name: String,
}

/// BTF in which these typedefs and functions have their ids, and all other types are blanks.
pub fn stub_btf(targets: &[Target]) -> Vec<u8> {
    const HEADER_WORDS: usize = 6;
    const VERSION: u8 = 1;
    let head = |name: usize, kind: u8| [name as u32, u32::from(kind) << 24, 0].map(u32::to_ne_bytes);
    let count = targets.iter().map(|target| target.id as usize).max().unwrap_or(0);
    let (mut types, mut strings) = (vec![head(0, kind::PTR); count], vec![0]);
    for target in targets {
        types[target.id as usize - 1] = head(strings.len(), target.kind);
        strings.extend(target.name.bytes().chain([0]));
    }
    let types = types.as_flattened().as_flattened();
    let sizes = [HEADER_WORDS * WORD, 0, types.len(), types.len(), strings.len()];
    let sizes = sizes.map(|size| (size as u32).to_ne_bytes());
    [&MAGIC.to_ne_bytes(), &[VERSION, 0], sizes.as_flattened(), types, &strings].concat()
}
