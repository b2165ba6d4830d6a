//! This process's arguments as they were typed, for the command that a report prints to get its policies.

use crate::render::FixScope;

/// This process's arguments, without `-o`.
pub fn without_format() -> Vec<String> {
    split_format().0
}

/// The value of this process's `-o`, also where its other arguments are wrong.
pub fn format() -> Option<String> {
    split_format().1
}

fn split_format() -> (Vec<String>, Option<String>) {
    let mut words = std::env::args_os().skip(1).map(|word| word.display().to_string());
    let (mut kept, mut format) = (Vec::new(), None);
    while let Some(word) = words.next() {
        // Only the short options without a value can come before -o in one word.
        let short = word
            .strip_prefix('-')
            .and_then(|letters| letters.trim_start_matches(['v', 'q', 'k']).strip_prefix('o'));
        match short.or(word.strip_prefix("--output")) {
            Some("") => format = words.next(),
            Some(value) => format = Some(value.trim_start_matches('=').to_owned()),
            None if word == "--" => kept.extend([word].into_iter().chain(words.by_ref())),
            None => kept.push(word),
        }
    }
    (kept, format)
}

pub fn fix_scope(scope: FixScope) -> Option<String> {
    (scope == FixScope::Port).then(|| "--fix-scope=port".to_owned())
}
