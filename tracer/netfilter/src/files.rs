//! Dumps that people saved, as one ruleset. Unlike a snapshot, files don't say what they are or what they lack,
//! so this settles both from their contents, and says what it assumed.

use std::path::Path;

use anyhow::{anyhow, bail, ensure};

use super::model::Gap;
use super::parse::{Dumps, NftTable, Run, excerpt};
use super::saved::undo_mail_quoting;
use super::{Backend, Family, HookPoint, Ruleset, Table, read_saved};

const FILTER_HOOKS: [HookPoint; 3] = [HookPoint::Input, HookPoint::Forward, HookPoint::Output];

const NOT_DORMANT: &str = "Older versions of nft don't say in their JSON that a table is dormant, so podpath may apply one that is.";

/// Tables are compared with each other, and no node has nearly so many.
const MAX_TABLES: usize = 1024;

/// A file's text, and what to call it in a message.
pub struct SavedFile {
    pub name: String,
    pub text: String,
}

impl SavedFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let name = if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
        Ok(Self { name, text: undo_mail_quoting(read_saved(path)?) })
    }
}

impl Ruleset {
    /// Each file may hold any of the dumps. `ipv6` is the version of the packet to be asked about.
    pub fn from_saved(files: &[SavedFile], ipv6: bool) -> anyhow::Result<Self> {
        let mut dumps = Dumps::default();
        let mut failed = Vec::new();
        for file in files {
            let found = dumps.found();
            dumps.read(&file.text, &file.name);
            let message =
                file.text.lines().map(str::trim).rfind(|line| !line.is_empty() && !line.starts_with('#'));
            if let Some(message) = message.filter(|_| dumps.found() == found) {
                let cause = message.rsplitn(3, ": ").take(2).map(str::len).sum::<usize>() + ": ".len();
                let message = excerpt(message.get(message.len().saturating_sub(cause)..).unwrap_or(message));
                failed.push(format!(
                    "{} has no rules, only {message}. Any that it should have had are left out.",
                    file.name
                ));
            }
        }
        refuse_without_rules(&dumps, files)?;
        let Dumps { mut runs, nft, ipsets, defects, hidden, listed, has_json, .. } = dumps;
        let mut ruleset = Self { ipsets: ipsets.into(), ..Self::default() };
        ruleset.gaps.extend(defects.into_iter().map(|defect| Gap::new(Family::Inet, defect)));

        // Those that say what they are come first, because the others get the places that are left.
        runs.sort_by_key(|run| (run.is_verbose, run.ipv6().is_none(), run.backend().is_none()));
        let mut doubts = Uncertainties::default();
        for run in runs {
            ruleset.add_run(run, ipv6, &nft, &mut doubts);
        }
        let has_iptables = ruleset.tables.iter().any(|table| table.family.sees(ipv6));
        let only_other_version = !has_iptables
            && !ruleset.tables.is_empty()
            && !nft.iter().any(|native| native.table.family.sees(ipv6));
        ruleset.add_native(nft, doubts.verbose);
        for table in &ruleset.tables {
            table
                .check_nesting()
                .map_err(|why| anyhow!("{why}; save the rules again from the node, and don't edit them"))?;
        }

        let tool = if ipv6 { "ip6tables" } else { "iptables" };
        if only_other_version {
            ruleset.add_gap(
                ipv6,
                None,
                format!("the dumps have no IPv{} rules: run `{tool}-save`", if ipv6 { 6 } else { 4 }),
            );
        }
        if let Some(place) = hidden.filter(|_| !has_iptables) {
            ruleset.add_gap(
                ipv6,
                None,
                format!("{place} is from `iptables -L` without -v, which hides matches: run `{tool}-save`"),
            );
        }
        for (family, name) in listed.iter().take(MAX_TABLES) {
            if [Backend::Nftables, Backend::IptablesNft]
                .iter()
                .all(|&it| ruleset.table(it, *family, name).is_none())
            {
                let why = format!(
                    "the dumps name the table {family} {name}, and lack its rules: save the whole output of `nft list ruleset`"
                );
                ruleset.gaps.push(Gap::new(*family, why));
            }
        }
        ruleset.note_missing_tables(ipv6, &doubts);
        ruleset.premises.extend(failed.into_iter().chain(has_json.then(|| NOT_DORMANT.to_owned())));
        Ok(ruleset)
    }

    fn add_run(&mut self, mut run: Run, asked_ipv6: bool, native: &[NftTable], doubts: &mut Uncertainties) {
        if run.is_verbose {
            // Any other dump of the same table says more.
            let (backend, family) = (run.backend(), Family::of(run.ipv6().unwrap_or(asked_ipv6)));
            run.tables.retain(|listing| {
                let is_same =
                    |known: &Table| backend.is_none_or(|it| it == known.backend) && known.family == family;
                !self.tables().any(|known| is_same(known) && known.name == listing.table.name)
            });
        }
        // A table that is there already, with other rules, can't be the same one.
        let clashes = |backend, ipv6| {
            run.tables.iter().any(|listing| {
                self.table(backend, Family::of(ipv6), &listing.table.name)
                    .is_some_and(|known| !known.has_rules_of(&listing.table))
            })
        };
        let stated_elsewhere = doubts.stated_versions.contains(&asked_ipv6)
            && [Backend::IptablesLegacy, Backend::IptablesNft]
                .into_iter()
                .any(|backend| clashes(backend, asked_ipv6));
        let has_rules = run.tables.iter().any(|listing| listing.table.chains().any(|chain| !chain.is_idle()));
        let ipv6 = run.ipv6().unwrap_or(asked_ipv6);
        if run.ipv6().is_none() && stated_elsewhere {
            if has_rules && self.gaps.is_empty() {
                let why = "two dumps have the same table, and one doesn't say if it is of IPv4 or IPv6: run `iptables-save` and `ip6tables-save`";
                self.add_gap(ipv6, None, why.into());
            }
            return;
        }
        doubts.stated_versions.extend(run.ipv6());
        let is_seen_by_nft = run.tables.iter().any(|listing| {
            native.iter().any(|each| {
                each.table.family == Family::of(ipv6)
                    && each.table.name == listing.table.name
                    && each.table.has_chains_of(&listing.table)
            })
        });
        let backend = run.backend().unwrap_or(if !is_seen_by_nft && clashes(Backend::IptablesNft, ipv6) {
            Backend::IptablesLegacy
        } else {
            Backend::IptablesNft
        });
        if ipv6 == asked_ipv6 {
            doubts.backend |= run.backend().is_none() && !is_seen_by_nft && !run.tables.is_empty();
            doubts.legacy |= run.warns_of_legacy.is_some();
            doubts.listed |= run.tables.iter().any(|listing| listing.alone);
            doubts.verbose |= run.is_verbose && !run.tables.is_empty();
            doubts.unfinished |= run.is_unfinished();
            doubts.incompatible.extend(run.incompatible);
        }
        for mut listing in run.tables {
            if listing.alone && listing.table.name == "filter" && listing.defect.is_none() {
                for hook in
                    FILTER_HOOKS.into_iter().filter(|hook| listing.table.chain(&hook.to_string()).is_none())
                {
                    self.add_gap(
                        ipv6,
                        Some(hook),
                        format!("the dump lacks the chain {hook}: run `iptables-save`"),
                    );
                }
            }
            self.note_written_sets(&std::mem::take(&mut listing.written_sets));
            self.add_listing(listing, backend, ipv6);
        }
    }

    fn add_gap(&mut self, ipv6: bool, hook: Option<HookPoint>, reason: String) {
        self.gaps.push(Gap { hook, ..Gap::new(Family::of(ipv6), reason) });
    }

    fn note_missing_tables(&mut self, ipv6: bool, doubts: &Uncertainties) {
        let tool = if ipv6 { "ip6tables" } else { "iptables" };
        let tables: Vec<&Table> = self.tables().filter(|table| table.family.sees(ipv6)).collect();
        let has = |name: &str| tables.iter().any(|table| table.name == name);
        let of = |backend| tables.iter().any(|table| table.backend == backend);
        let mut gaps = Vec::new();
        if doubts.legacy && !of(Backend::IptablesLegacy) {
            gaps.push((
                None,
                format!(
                    "the dump warns that legacy tables also exist: add the output of `{tool}-legacy-save`"
                ),
            ));
        }
        for name in doubts
            .incompatible
            .iter()
            .filter(|name| self.table(Backend::Nftables, Family::of(ipv6), name).is_none())
        {
            gaps.push((
                None,
                format!("{tool} could not show the table {name}: add the output of `nft list ruleset`"),
            ));
        }
        // Calico and kube-proxy always write a filter table, so without one their dump is only a part.
        let is_of_kubernetes = tables
            .iter()
            .flat_map(|table| table.chains())
            .any(|chain| chain.name.starts_with("cali-") || chain.name == "KUBE-SERVICES");
        if !has("filter")
            && !of(Backend::Nftables)
            && (doubts.listed || doubts.unfinished || is_of_kubernetes)
        {
            gaps.extend(FILTER_HOOKS.map(|hook| {
                (
                    Some(hook),
                    format!("the dump lacks the filter table: save the whole output of `{tool}-save`"),
                )
            }));
        } else if doubts.listed && !["raw", "mangle", "nat"].into_iter().all(has) {
            let flag = if doubts.verbose { "-L" } else { "-S" };
            self.premises.push(format!("`{tool} {flag}` shows one table, and the others are assumed to be empty; `{tool}-save` shows all."));
        } else if doubts.unfinished {
            self.premises.push(
                "The dump lacks its closing line, so podpath assumes that it has no further table.".into(),
            );
        }
        if doubts.backend {
            self.premises.push("The dump doesn't say which iptables wrote it. podpath assumes iptables-nft; legacy gives the same result.".into());
        }
        gaps.into_iter().for_each(|(hook, why)| self.add_gap(ipv6, hook, why));
        if self.gaps.iter().any(|gap| gap.family.sees(ipv6) && gap.hook.is_none()) {
            // There is no answer that they could qualify.
            self.premises.clear();
        }
    }
}

/// What the runs of iptables leave open, for the IP version that is asked about.
#[derive(Default)]
struct Uncertainties {
    stated_versions: Vec<bool>,
    backend: bool,
    legacy: bool,
    listed: bool,
    verbose: bool,
    unfinished: bool,
    incompatible: Vec<String>,
}

fn refuse_without_rules(dumps: &Dumps, files: &[SavedFile]) -> anyhow::Result<()> {
    let count = dumps.nft.len() + dumps.runs.iter().map(|run| run.tables.len().max(1)).sum::<usize>();
    ensure!(
        count <= MAX_TABLES,
        "the dumps have more than {MAX_TABLES} tables, the most that podpath reads; give the dumps of one node"
    );
    if let Some(why) = &dumps.bad_json
        && count == 0
    {
        bail!("{why}");
    }
    if let Some(place) = &dumps.hidden
        && dumps.nft.is_empty()
        && dumps.runs.iter().all(|run| run.tables.is_empty())
    {
        bail!("{place} is from `iptables -L` without -v, which hides matches; run `iptables-save` instead");
    }
    let names: Vec<&str> = files.iter().map(|file| file.name.as_str()).collect();
    ensure!(
        count > 0,
        "found no rules in {}; save the output of `iptables-save` or `nft list ruleset`, run as root",
        names.join(" or ")
    );
    Ok(())
}

impl Table {
    fn has_chains_of(&self, other: &Self) -> bool {
        let mut with_rules = other.chains().filter(|chain| !chain.rules.is_empty());
        self.has_only_iptables_chains() && with_rules.all(|chain| self.chain(&chain.name).is_some())
    }
}
