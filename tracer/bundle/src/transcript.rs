//! Files with several commands' outputs: supportconfig's, and what `sh -x` prints.

use crate::output::{Output, Outputs};

const SECTION: &str = "#==[ ";
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// With `is_cut`, the last command's output is not whole, and is left out.
pub fn outputs(text: &str, is_cut: bool) -> Outputs {
    let is_traced = !text.contains(SECTION);
    let text = format!("\n{text}");
    let mut sections: Vec<&str> = text.split(if is_traced { "\n+ " } else { "\n#==[ " }).skip(1).collect();
    if is_cut {
        sections.pop();
    }
    let read = |section: &str| {
        let section = if is_traced { section } else { section.split_once("\n# ")?.1 };
        let (command, printed) = section.split_once('\n').unwrap_or((section, ""));
        let output = match command {
            FORWARDING => Output::Forwarding,
            "iptables" | "ip6tables" => {
                let (_, note) = printed.split_once("table_")?;
                let (table, _) = note.split_once(" module is not loaded")?;
                Output::NoLegacyTable { ipv6: command == "ip6tables", table: table.to_owned() }
            }
            _ => Output::of(command)?,
        };
        Some((output, printed.to_owned()))
    };
    sections.into_iter().filter_map(read).collect()
}
