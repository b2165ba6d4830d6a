//! Input that could keep podpath busy for ever, or exhaust its stack or memory.

use crate::*;

/// Chains that each jump so many times to the next.
fn nested(depth: usize, jumps: usize) -> String {
    let link = |level| format!("-A c{level} -j c{}\n", level + 1).repeat(jumps);
    format!(
        "*filter\n-A INPUT -j c0\n{}-A c{depth} -j LOG\nCOMMIT\n",
        (0..depth).map(link).collect::<String>()
    )
}

fn native(body: &str) -> Files {
    rules(format!("table ip t {{ chain c {{ type filter hook input priority 0; {body} }}\n}}\n"))
}

#[test]
fn loops_are_refused() {
    rules("*filter\n-A INPUT -j a\n-A a -p udp -g b\n-A b -j a\nCOMMIT\n").declines(
        TO_NODE,
        2,
        "leads back to itself",
    );
    native("jump d; }\nchain d { tcp dport vmap { 1 : goto d };").declines(
        TO_NODE,
        2,
        "leads back to itself",
    );
}

#[test]
fn depth_is_limited() {
    assert_eq!(rules(nested(120, 1)).verdict(TO_NODE), "accept INPUT policy");
    rules(nested(20_000, 1)).declines(TO_NODE, 2, "more than 128 deep");
    native(&format!("meta mark & {}1 drop;", "(".repeat(100_000))).declines(
        TO_NODE,
        3,
        "does not understand",
    );
}

#[test]
fn a_walk_that_doubles_at_each_level_is_given_up() {
    rules(nested(100, 2)).declines(TO_NODE, 3, "too many ways");
}

#[test]
fn many_doubts_do_not_multiply() {
    let doubt =
        |bit| format!("-A INPUT -m limit --limit 1/sec -j MARK --set-xmark {:#x}/0x0\n", 1u32 << (bit % 31));
    let dump = format!("*filter\n{}-A INPUT -j DROP\nCOMMIT\n", (0..300).map(doubt).collect::<String>());
    assert_eq!(rules(dump).verdict(TO_NODE), "drop INPUT 301");
}

#[test]
fn a_table_on_one_long_line() {
    let body = "udp dport 9 drop; ".repeat(30_000);
    assert_eq!(native(&format!("{body} drop;")).verdict(TO_NODE), "drop c 30001");
}

#[test]
fn size_is_limited() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((256 << 20) + 1).unwrap();
    Files::default().declines(
        &format!("{TO_NODE} --ruleset {}", file.path().display()),
        2,
        "larger than 256 MiB",
    );
    let tables: String = (0..2000).map(|number| format!("table ip t{number} {{\n}}\n")).collect();
    rules(tables).declines(TO_NODE, 2, "more than 1024 tables");
}
