//! The statements and expressions of libnftables-json(5), in nft's own words. One that is not listed here keeps only
//! its name, so the rule parser does not understand it, and decides nothing by it.

use serde_json::Value;

/// The selectors for which a bare value asks about any of its bits, and `==` about all.
const FLAGS: [&str; 3] = ["ct state", "ct status", "tcp flags"];
const DEVICES: [&str; 4] = ["iif", "oif", "iifname", "oifname"];

/// An object with one key, as that key and its value.
fn tagged(value: &Value) -> Option<(&str, &Value)> {
    value.as_object()?.iter().next().map(|(tag, inner)| (tag.as_str(), inner))
}

/// Those of the fields that are there, each after its word and a space.
fn fields(object: &Value, keys: &[(&str, &str)]) -> String {
    let present = keys.iter().filter_map(|(key, word)| Some((word, object.get(key)?)));
    present.map(|(word, value)| format!("{word} {}", expression(value))).collect()
}

pub fn joined(list: &Value, separator: &str) -> String {
    match list {
        Value::Array(items) => items.iter().map(expression).collect::<Vec<_>>().join(separator),
        one => expression(one),
    }
}

/// nft's strings have no escapes.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace(|c: char| c == '"' || c.is_control(), " "))
}

/// `before_counter` tells a match of iptables from its target, where the JSON does not.
pub fn statement(statement: &Value, before_counter: bool) -> String {
    let Some((tag, body)) = tagged(statement) else { return not_understood("statement") };
    let part = |key: &str| expression(&body[key]);
    match tag {
        "match" => {
            let left = part("left");
            let is_plain = !FLAGS.contains(&left.as_str()) && !left.contains(['&', '|', '^']);
            let right = match &body["right"] {
                Value::String(name) if DEVICES.contains(&left.as_str()) && !name.starts_with('@') => {
                    quoted(name)
                }
                right => operand(right),
            };
            match body["op"].as_str().unwrap_or("in") {
                "in" => format!("{left} {right}"),
                "==" if is_plain => format!("{left} {right}"),
                relation => format!("{left} {relation} {right}"),
            }
        }
        "mangle" => format!("{} set {}", part("key"), part("value")),
        "vmap" => format!("{} vmap {}", part("key"), part("data")),
        "counter" => format!("counter{}", fields(body, &[("packets", " packets"), ("bytes", " bytes")])),
        "log" => format!("log{}", fields(body, &[("prefix", " prefix"), ("group", " group")])),
        "limit" | "quota" if body.is_string() => format!("{tag} name {}", expression(body)),
        "limit" => format!("limit rate {}{}/{}", over(body), part("rate"), part("per")),
        "quota" => format!("quota {}{} {}", over(body), part("val"), part("val_unit")),
        "ct count" => format!("ct count {}{}", over(body), part("val")),
        "meter" => format!("meter {} {{ {} }}", part("name"), part("key")),
        "flow" => format!("flow add {}", part("flowtable")),
        "set" => {
            let inner = body["stmt"].as_array().into_iter().flatten();
            let inner: String = inner.map(|it| format!(" {}", self::statement(it, false))).collect();
            format!("{} {} {{ {}{inner} }}", part("op"), part("set"), part("elem"))
        }
        "reject" if body["type"] == "tcp reset" => "reject with tcp reset".into(),
        "reject" => format!("reject{}", fields(body, &[("type", " with"), ("expr", "")])),
        "dnat" | "snat" | "masquerade" | "redirect" => translation(tag, body),
        "xt" if body.is_null() => format!("xt {} unnamed", if before_counter { "match" } else { "target" }),
        "xt" => format!("xt {} {}", part("type"), part("name")),
        "notrack" | "queue" | "tproxy" | "synproxy" | "last" => tag.into(),
        "ct helper" | "ct timeout" | "ct expectation" => format!("{tag} set {}", expression(body)),
        _ => expression(statement),
    }
}

fn over(body: &Value) -> &'static str {
    if body["inv"] == true { "over " } else { "" }
}

fn translation(verb: &str, body: &Value) -> String {
    let mut text = format!("{verb}{}", fields(body, &[("family", ""), ("type_flags", "")]));
    let (address, port) = (body.get("addr").map(expression), body.get("port").map(expression));
    let mut flags = body.get("flags").map(expression).unwrap_or_default();
    if flags.contains("netmap") {
        flags = flags.split(',').filter(|&flag| flag != "netmap").collect::<Vec<_>>().join(",");
    }
    text += &match (address, port) {
        (Some(address), Some(port)) if address.contains(' ') => format!(" to {address} :{port}"),
        (Some(address), Some(port)) if address.contains(':') => format!(" to [{address}]:{port}"),
        (Some(address), None) => format!(" to {address}"),
        (address, Some(port)) => format!(" to {}:{port}", address.unwrap_or_default()),
        (None, None) => String::new(),
    };
    format!("{text} {flags}").trim_end().to_owned()
}

/// Between braces. In a map, each is a pair.
pub fn elements(list: &Value, separator: &str) -> String {
    let element = |element: &Value| match element.as_array().map(Vec::as_slice) {
        Some([key, data]) => format!("{} : {}", expression(key), expression(data)),
        _ => expression(element),
    };
    let all = list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice);
    format!("{{ {} }}", all.iter().map(element).collect::<Vec<_>>().join(separator))
}

pub fn expression(value: &Value) -> String {
    let (tag, body) = match value {
        Value::Bool(exists) => return if *exists { "exists" } else { "missing" }.into(),
        Value::Number(number) => return number.to_string(),
        Value::String(word) => {
            let is_bare = word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:@*".contains(c));
            return if is_bare && !word.is_empty() { word.clone() } else { quoted(word) };
        }
        Value::Array(_) => return joined(value, ","),
        Value::Null | Value::Object(_) => tagged(value).unwrap_or(("null", value)),
    };
    let part = |key: &str| expression(&body[key]);
    match tag {
        "accept" | "drop" | "continue" | "return" => tag.into(),
        "jump" | "goto" => format!("{tag} {}", part("target")),
        "payload" if body.get("base").is_some() => {
            format!("@{},{},{}", part("base"), part("offset"), part("len"))
        }
        "payload" if body.get("tunnel").is_none() => format!("{} {}", part("protocol"), part("field")),
        "meta" if DEVICES.contains(&part("key").as_str()) => part("key"),
        "meta" | "socket" | "osf" => format!("{tag} {}", part("key")),
        "ct" | "rt" => {
            let key =
                body["key"].as_str().unwrap_or_default().split(' ').map(|word| expression(&word.into()));
            format!("{tag}{} {}", fields(body, &[("dir", ""), ("family", "")]), Vec::from_iter(key).join(" "))
        }
        "fib" => format!("fib {} {}", joined(&body["flags"], " . "), part("result")),
        "exthdr" if body.get("field").is_none() => format!("exthdr {}", part("name")),
        "exthdr" => format!("{} {}", part("name"), part("field")),
        "tcp option" | "sctp chunk" => format!("{tag}{}", fields(body, &[("name", ""), ("field", "")])),
        "numgen" | "jhash" | "symhash" => {
            let keys =
                [("mode", ""), ("expr", ""), ("mod", " mod"), ("seed", " seed"), ("offset", " offset")];
            format!("{tag}{}", fields(body, &keys)).replace(" offset 0", "")
        }
        "prefix" => format!("{}/{}", part("addr"), part("len")),
        "range" => joined(body, "-"),
        "concat" => joined(body, " . "),
        "set" => elements(body, ", "),
        "map" => format!("{} map {}", part("key"), part("data")),
        "elem" => format!("{}{}", part("val"), fields(body, &[("comment", " comment")])),
        "&" | "|" | "^" | "<<" | ">>" => {
            let mut operands = Vec::new();
            flatten(tag, value, &mut operands);
            operands.join(&format!(" {tag} "))
        }
        _ => not_understood(tag),
    }
}

/// The operands of a run of one operator.
fn flatten(operator: &str, value: &Value, operands: &mut Vec<String>) {
    match value[operator].as_array().map(Vec::as_slice) {
        Some([first, rest @ ..]) => {
            flatten(operator, first, operands);
            // A list of flags is all of them together.
            let one =
                |it: &Value| if it.is_array() { format!("({})", joined(it, " | ")) } else { operand(it) };
            operands.extend(rest.iter().map(one));
        }
        _ => operands.push(operand(value)),
    }
}

fn operand(value: &Value) -> String {
    match tagged(value) {
        Some(("&" | "|" | "^" | "<<" | ">>", _)) => format!("({})", expression(value)),
        _ => expression(value),
    }
}

fn not_understood(tag: &str) -> String {
    format!("json:{}", tag.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
}
