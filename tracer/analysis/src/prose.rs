//! Lists and counts as a sentence gives them.

/// As in `a, b, c and 7 more`.
pub fn list<T: AsRef<str>>(items: &[T], at_most: usize) -> String {
    let mut shown: Vec<_> = items.iter().take(at_most).map(|item| item.as_ref().to_owned()).collect();
    if items.len() > at_most {
        shown.push(format!("{} more", items.len() - at_most));
    }
    match shown.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => shown.concat(),
    }
}

/// As in `1 rule` or `3,000 rules`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

pub fn number(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", self::number(number / 1000), number % 1000),
    }
}

/// A clause that starts with an English word, as a sentence.
pub fn sentence(clause: &str) -> String {
    let mut sentence = format!("{clause}.");
    sentence.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    sentence
}

/// A share from 0 to 1, as in `0.04%`, `5.2%` or `25%`.
pub fn percent(share: f64) -> String {
    match 100.0 * share {
        0.0 => "0%".to_owned(),
        percent @ ..0.01 => format!("{percent:.4}%"),
        percent @ ..1.0 => format!("{percent:.2}%"),
        percent @ (..10.0 | 99.0..100.0) => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}
