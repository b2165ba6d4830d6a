//! A check's log, `check.json`. As with records, no pattern has `..`.

use jiff::Timestamp;
use podpath_analysis::diagnose::check::{
    Attempt, Chain, Client, ClientResult, ConnectOutcome, Defect, Destination, HttpCheck, Log,
    MissingRecording, SeenCertificate, TlsCheck, Trust,
};
use podpath_recording::{Certificate, CertificateFile, Names, NodeName};

use crate::Redactor;

/// Of the kubectl commands that a defect advises.
const COMMAND_WORDS: &str = "kubectl n describe logs patch service pod c previous type json p op replace path spec ports \
                             targetPort value";
const SUBJECT_FIELDS: [&str; 7] = ["CN", "O", "OU", "C", "ST", "L", "DC"];
const DAY: i64 = 24 * 3600;

impl Redactor {
    pub fn log(&mut self, log: &Log) -> Log {
        #[rustfmt::skip]
        let Log {
            target, started, expect, passive, watched_clients, watched_destinations, repeated, by_name, attempts,
            examined, defects, absences, not_tested, notes,
        } = log.clone();
        Log {
            target: self.target(&target),
            started,
            expect,
            passive,
            watched_clients: self.each(watched_clients, Self::client),
            watched_destinations: self.each(watched_destinations, Self::destination),
            repeated,
            by_name,
            attempts: self.each(attempts, |this, Attempt { group, client, destination, seen }| Attempt {
                group: this.sentence(&group),
                client: this.client(client),
                destination: this.destination(destination),
                seen: this.result(seen),
            }),
            examined: examined
                .into_iter()
                .map(|(node, names)| (self.object_name(&node), self.names(names)))
                .collect(),
            defects: self.each(defects, Self::defect),
            absences: self.each(absences, |this, MissingRecording { node, why }| MissingRecording {
                node: this.object_name(&node),
                why: this.sentence(&why),
            }),
            not_tested: self.sentences(&not_tested),
            notes: self.sentences(&notes),
        }
    }

    /// The targets that are one word are podpath's own.
    fn target(&mut self, target: &str) -> String {
        if ["metrics", "dns", "cluster"].contains(&target) {
            return target.to_owned();
        }
        self.sentence(target)
    }

    fn client(&mut self, Client { node, pod, addresses, is_outside }: Client) -> Client {
        let node = if is_outside { Client::here().node } else { self.object_name(&node) };
        Client { node, pod: pod.map(|it| self.name(&it)), addresses: self.addresses(&addresses), is_outside }
    }

    fn destination(&mut self, destination: Destination) -> Destination {
        let Destination { name, address, app_protocol, node, question, search, host, http, tls, role } =
            destination;
        let TlsCheck { hosts, trust } = tls;
        let trust = match trust {
            Trust::Unknown | Trust::Usual => trust,
            Trust::Anything(setting) => Trust::Anything(self.sentence(&setting)),
            Trust::Bundle(source) => Trust::Bundle(self.sentence(&source)),
            Trust::System(owner) => Trust::System(self.sentence(&owner)),
        };
        Destination {
            name: self.sentence(&name),
            address: self.socket(address),
            app_protocol,
            node: node.map(|it| self.object_name(&it)),
            question: question.map(|it| self.host(&it)),
            search: self.each(search, |this, it| this.host(&it)),
            host: host.map(|it| self.with_port(&it, Self::host)),
            http: http.map(|HttpCheck { path, expected_status }| HttpCheck {
                path: self.url_path(&path),
                expected_status,
            }),
            tls: TlsCheck { hosts: self.each(hosts, |this, it| this.host(&it)), trust },
            role,
        }
    }

    fn result(&mut self, result: ClientResult) -> ClientResult {
        use ConnectOutcome::*;
        let ClientResult {
            source,
            ending,
            full_request,
            full_reply,
            remark,
            steps,
            status,
            certificate,
            addresses,
        } = result;
        let ending = match ending {
            Answered | Sent | TimedOut | Stalled | Silent | NoSuchName => ending,
            Refused(words) => Refused(self.sentence(&words)),
            NoRoute(words) => NoRoute(self.sentence(&words)),
            ServerFailure(words) => ServerFailure(self.sentence(&words)),
            NotTried(why) => NotTried(self.sentence(&why)),
        };
        ClientResult {
            source: source.map(|it| self.socket(it)),
            ending,
            full_request,
            full_reply,
            remark: remark.map(|it| self.sentence(&it)),
            steps,
            status,
            certificate: certificate.map(|it| Box::new(self.seen_certificate(*it))),
            addresses: self.addresses(&addresses),
        }
    }

    fn seen_certificate(
        &mut self,
        SeenCertificate { leaf, seen_at, chain }: SeenCertificate,
    ) -> SeenCertificate {
        let chain = match chain {
            Chain::Trusted | Chain::UnknownAuthority | Chain::WrongUsage | Chain::NotVerified => chain,
            Chain::OutOfDate(authority) => Chain::OutOfDate(Box::new(self.certificate(*authority, seen_at))),
        };
        SeenCertificate { leaf: self.certificate(leaf, seen_at), seen_at, chain }
    }

    fn certificate(&mut self, certificate: Certificate, seen_at: Timestamp) -> Certificate {
        let Certificate { subject, issuer, common_name, names, addresses, not_before, not_after } =
            certificate;
        let [subject, issuer] =
            [subject, issuer].map(|it| self.name_keeping(&it, |word| SUBJECT_FIELDS.contains(&word)));
        Certificate {
            subject,
            issuer,
            common_name: common_name.map(|it| self.host(&it)),
            names: self.each(names, |this, it| this.host(&it)),
            addresses: self.addresses(&addresses),
            not_before: to_the_day(not_before, seen_at),
            not_after: to_the_day(not_after, seen_at),
        }
    }

    fn names(&mut self, Names { hostname, node, node_addresses, certificates, read_at }: Names) -> Names {
        Names {
            hostname: self.host(&hostname),
            node: node.map(|NodeName { name, source }| NodeName {
                name: self.host(&name),
                source: self.sentence(&source),
            }),
            node_addresses: self.addresses(&node_addresses),
            certificates: self.each(certificates, |this, CertificateFile { path, certificate }| {
                CertificateFile {
                    path: this.path(&path.to_string_lossy()).into(),
                    certificate: this.certificate(certificate, read_at),
                }
            }),
            read_at,
        }
    }

    fn defect(&mut self, Defect { target, why, kind, details, fix, command }: Defect) -> Defect {
        let before = [""].into_iter().chain(command.iter().map(String::as_str));
        let command = before.zip(&command).map(|(before, word)| match before {
            "-n" | "-c" | "service" | "pod" | "logs" => self.name(word),
            _ => self.name_keeping(word, |part| {
                COMMAND_WORDS.split_whitespace().any(|known| known == part) || part.parse::<u16>().is_ok()
            }),
        });
        Defect {
            command: command.collect(),
            target: self.sentence(&target),
            why: self.sentence(&why),
            kind,
            details: self.sentences(&details),
            fix: fix.map(|it| self.sentence(&it)),
        }
    }
}

/// Its exact times would find a certificate in the public logs. One on the day of the check decides the verdict.
fn to_the_day(time: Timestamp, seen_at: Timestamp) -> Timestamp {
    let day = |time: Timestamp| time.as_second().div_euclid(DAY);
    if day(time) == day(seen_at) { time } else { Timestamp::from_second(day(time) * DAY).unwrap_or(time) }
}
