//! The README's podpath commands, for the tests that run them.

/// The lines of its shell blocks that start podpath.
pub fn commands() -> impl Iterator<Item = &'static str> {
    let blocks = include_str!("../../README.md").split("```sh\n").skip(1);
    let lines = blocks.flat_map(|block| block.lines().take_while(|&line| line != "```"));
    lines.filter(|line| line.starts_with("podpath "))
}
