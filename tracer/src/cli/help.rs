//! What podpath says about itself: the examples under `--help`, shell completions, and the manual page.

use std::io::{self, Write};

use clap::builder::Styles;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::{Cli, Exit};
use crate::render;

/// What an example does, and its command line.
type Example = (&'static str, &'static str);

const OVERVIEW: &[Example] = &[
    ("Why does `kubectl top` fail? With a kubeconfig, from anywhere", "podpath check metrics"),
    ("Watch one port on this node, as root", "podpath trace --port 10250 -w $(hostname).podpath"),
    ("Join the recordings of several nodes", "podpath report *.podpath --objects cluster.yaml"),
];

const EXAMPLES: &[(&str, &[Example])] = &[
    (
        "check",
        &[
            ("Both connections that `kubectl top` needs", "podpath check metrics"),
            ("From a pod to a Service", "podpath check svc/shop/web:443 --from pod/shop/client"),
            (
                "A URL, as the pods resolve it",
                "podpath check http://web.shop/health --from deploy/shop/front",
            ),
            ("A LoadBalancer or NodePort, from this machine", "podpath check svc/shop/web --from here"),
            ("What is this pod failing to reach?", "podpath check --from pod/shop/client"),
            ("What did the upgrade change?", "podpath check cluster --baseline before"),
            (
                "Watch real traffic, and keep the recordings",
                "podpath check dns --passive --duration 10m -w dns",
            ),
            (
                "Prove that a policy denies a connection",
                "podpath check pod/shop/db:5432 --from pod/dev/shell --expect denied",
            ),
            ("Without the API server", "podpath check 172.31.1.58:6443 --ssh server-1 --ssh server-2"),
        ],
    ),
    (
        "can-reach",
        &[
            ("Do the policies allow it?", "podpath can-reach --from deploy/shop/web --to svc/shop/db:5432"),
            ("What would this policy break?", "podpath can-reach --apply default-deny.yaml"),
            (
                "Without the API server",
                "podpath can-reach --objects cluster.yaml --from apiserver --to ns/kube-system",
            ),
        ],
    ),
    (
        "trace",
        &[
            ("Pod traffic and the kubelet's port, for 30 s", "podpath trace --duration 30s"),
            ("Trace one request", "podpath trace --to 10.43.0.1:443 -- curl -km5 https://10.43.0.1"),
            (
                "Record, on each node, for `podpath report`",
                "podpath trace --port 10250 -w $(hostname).podpath",
            ),
            ("Wait for a rare fault", "podpath trace --port 53 --stop-on-fault --ring -w dns.podpath"),
        ],
    ),
    (
        "report",
        &[
            (
                "The verdicts, with the names of pods and policies",
                "podpath report *.podpath --objects cluster.yaml",
            ),
            (
                "A page for the ticket",
                "podpath report *.podpath --objects cluster.yaml -o html > report.html",
            ),
            (
                "The NetworkPolicy that allows the denied flows",
                "podpath report *.podpath --objects cluster.yaml -o fix > fix.yaml",
            ),
            ("Fail on loss or delay too", "podpath report *.podpath --max-loss 1% --max-latency 50ms"),
            ("From tcpdump's files, each named after its node", "podpath report node-1.pcap node-2.pcap"),
            ("All nodes' packets, for Wireshark", "podpath report *.podpath -o pcapng > trace.pcapng"),
        ],
    ),
    ("inspect", &[("Read a recording before you send it", "podpath inspect server-1.podpath | less")]),
    (
        "explain",
        &[
            (
                "Would this node accept the connection? From `iptables-save -c`",
                "podpath explain --ruleset rules.txt --in eth0 \\\n  --from 172.31.4.46 --to 172.31.1.58:10250",
            ),
            (
                "Would Calico allow it to reach the pod?",
                "podpath explain --ruleset rules.txt --ipsets sets.txt --routes routes.txt \\\n  \
                 --objects cluster.yaml --from 10.42.81.192 --to 10.42.252.200:10250",
            ),
        ],
    ),
    (
        "doctor",
        &[
            ("Can this node be traced, and is it set up correctly? As root", "podpath doctor"),
            (
                "Check every node, and compare them with each other and with the objects",
                "podpath doctor --cluster",
            ),
            ("The same for recordings, with no node", "podpath doctor *.podpath --objects cluster.yaml"),
            (
                "The same for support bundles",
                "podpath doctor node-1.tar.gz node-2.tar.gz --objects objects.yaml",
            ),
        ],
    ),
    (
        "redact",
        &[
            (
                "Replace the names and addresses before you share them",
                "podpath redact incident/ -w shared/ --key site.key",
            ),
            ("Put the real names back into an answer", "podpath redact --key site.key --restore answer.txt"),
        ],
    ),
    (
        "verify",
        &[
            ("Build each fault in private namespaces, and check the verdict", "podpath verify"),
            ("The same for a CI server", "podpath verify --junit verify.xml"),
        ],
    ),
    ("completions", &[("For this shell session", "source <(podpath completions bash)")]),
    ("man", &[("Read it without installing it", "podpath man | man -l -")]),
];

const EXIT_CODES: &str = "0  no fault found; with -o fix, a fix was written
1  at least one flow failed, or --max-loss or --max-latency was exceeded
2  could not run
3  inconclusive: nothing matched, or a verdict is unknown";

/// Print a script that completes podpath's commands and options in a shell
#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell
    shell: clap_complete::Shell,
}

/// Print the manual page, in roff
#[derive(clap::Args)]
pub struct ManArgs {}

/// The command line, with examples under each command's help.
pub fn command() -> Command {
    let section = |title: &str, text: &str| {
        let (style, text) = (*Styles::default().get_header(), textwrap::indent(text, "  "));
        format!("{style}{title}:{style:#}\n{}", text.trim_end())
    };
    let overview = [section("Examples", &listed(OVERVIEW)), section("Exit codes", EXIT_CODES)].join("\n\n");
    let root = Cli::command().term_width(render::Terminal::detect().width).after_help(overview);
    EXAMPLES.iter().fold(root, |command, (name, examples)| {
        command
            .mut_subcommand(name, |subcommand| subcommand.after_help(section("Examples", &listed(examples))))
    })
}

fn listed(examples: &[Example]) -> String {
    examples.iter().map(|(what, line)| format!("# {what}\n{line}\n")).collect::<Vec<_>>().join("\n")
}

pub fn completions(args: CompletionsArgs) -> anyhow::Result<Exit> {
    // The generator panics if it can't write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "podpath", &mut script);
    print(&script)
}

/// One page for all commands, so that there is one file to install.
pub fn man(_: ManArgs) -> anyhow::Result<Exit> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let (mut page, whole) = (Vec::new(), Man::new(root.clone()));
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    verbatim(&mut page, "EXAMPLES", &listed(OVERVIEW))?;
    for subcommand in root.get_subcommands().filter(|it| !it.is_hide_set()) {
        let (name, mut part) = (subcommand.get_name(), Vec::new());
        let own = Man::new(subcommand.clone());
        own.render_description_section(&mut part)?;
        own.render_synopsis_section(&mut part)?;
        own.render_options_section(&mut part)?;
        for (_, examples) in EXAMPLES.iter().filter(|(of, _)| *of == name) {
            verbatim(&mut part, "EXAMPLES", &listed(examples))?;
        }
        Roff::new().control("SH", [&*format!("PODPATH {}", name.to_uppercase())]).to_writer(&mut page)?;
        page.extend(String::from_utf8_lossy(&part).replace("\n.SH ", "\n.SS ").bytes());
    }
    verbatim(&mut page, "EXIT STATUS", EXIT_CODES)?;
    print(&page)
}

fn verbatim(page: &mut Vec<u8>, title: &str, text: &str) -> io::Result<()> {
    Roff::new()
        .control("SH", [title])
        .control("nf", [])
        .text([roman(text.trim_end())])
        .control("fi", [])
        .to_writer(page)
}

fn print(bytes: &[u8]) -> anyhow::Result<Exit> {
    let mut out = render::stdout();
    out.write_all(bytes)?;
    out.flush()?;
    Ok(Exit::NoFault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example() {
        let command = command();
        let lacking =
            command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_after_help().is_none());
        assert_eq!(lacking.map(Command::get_name).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn every_example_parses_and_fits_80_columns() {
        for (_, line) in OVERVIEW.iter().chain(EXAMPLES.iter().flat_map(|(_, examples)| *examples)) {
            assert!(line.lines().all(|line| line.len() <= 78), "{line}");
            let own = line.strip_prefix("source <(").map_or(*line, |inner| inner.trim_end_matches(')'));
            let words = shlex::split(&own.split(['|', '>']).next().unwrap().replace("\\\n", "")).unwrap();
            command().try_get_matches_from(words).unwrap_or_else(|error| panic!("{line}: {error}"));
        }
    }
}
