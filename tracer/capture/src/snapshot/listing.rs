//! Rewrites what `iptables -S -v` prints as `iptables-save -c` would print it.
//!
//! `iptables-nft-save` fetches every table, even with `-t`, and starts again at each commit to any of them. `-S` fetches
//! only its own table, so it can read a small one while kube-proxy keeps changing a large one.

/// `None` if a line is not understood.
pub fn as_saved(table: &str, listing: &str) -> Option<String> {
    let mut saved = format!("*{table}\n");
    for line in listing.lines().filter(|line| !line.starts_with('#')) {
        saved += &match line.split_at_checked(3)? {
            ("-N ", chain) => format!(":{chain} - [0:0]\n"),
            ("-P ", policy) => {
                without_counters(policy).map(|(policy, counts)| format!(":{policy} {counts}\n"))?
            }
            ("-A ", _) => without_counters(line).map(|(rule, counts)| format!("{counts} {rule}\n"))?,
            _ => return None,
        };
    }
    Some(saved + "COMMIT\n")
}

/// The counters are `-c PACKETS BYTES`, outside any quotes.
fn without_counters(line: &str) -> Option<(String, String)> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let (start, _) = line.char_indices().find(|&(at, character)| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        !is_quoted && line[at..].starts_with(" -c ")
    })?;
    let mut words = line[start + " -c ".len()..].splitn(3, ' ');
    let (packets, bytes): (u64, u64) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    let rest = words.next().map(|rest| format!(" {rest}")).unwrap_or_default();
    Some((format!("{}{rest}", &line[..start]), format!("[{packets}:{bytes}]")))
}

#[cfg(test)]
mod tests {
    use super::as_saved;

    #[test]
    fn counters_move_to_the_front_and_quoted_text_stays() {
        let listing = r#"-P FORWARD DROP -c 5 300
-N X
-A FORWARD -m comment --comment "a \" -c 1 2 b" -c 7 420 -j LOG --log-prefix "x -c 3 4"
-A X -c 0 0
"#;
        let saved = r#"*filter
:FORWARD DROP [5:300]
:X - [0:0]
[7:420] -A FORWARD -m comment --comment "a \" -c 1 2 b" -j LOG --log-prefix "x -c 3 4"
[0:0] -A X
COMMIT
"#;
        assert_eq!(as_saved("filter", listing).as_deref(), Some(saved));
        assert_eq!(as_saved("filter", "-A X -j DROP\n"), None);
    }
}
