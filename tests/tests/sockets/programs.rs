//! Real clients and servers over a delayed wire. A client's exit status says what became of its flows.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use podpath_lab::wire::Conditions;
use podpath_lab::{Lab, Pod, Wiring, in_parallel, patience};
use podpath_tests::pair::{Pair, list, plain};
use serde_json::Value;

use crate::{add_wire, describe, has_wire, is_called_failed, keep, outcome, report};

#[derive(Clone, Copy, Debug)]
enum Expect {
    Delivered,
    /// The network did its part, and the verdict has to hint at the rest.
    DeliveredButTlsFailed,
    /// iperf3's server resets an upload that it has not read to the end, and says on another connection that
    /// all is well. The upload itself is then like any that a server cuts off.
    DeliveredOrResetByServer,
    Failed(&'static str),
}

/// A client's command, its exit status, and what its flows are then. One of their ports is `port`.
struct Case {
    pod: &'static str,
    port: u16,
    command: String,
    exit: i32,
    expect: Expect,
}

/// The command finds the server's address in `$WEB` and the case's port in `$PORT`.
fn case(port: u16, command: impl Into<String>, exit: i32, expect: Expect) -> Case {
    Case { pod: "client", port, command: command.into(), exit, expect }
}

/// A firewall on the server's node drops what comes to this port.
const BLOCKED: u16 = 7001;

struct Site {
    name: String,
    lab: Lab,
    servers: Vec<Child>,
    folder: tempfile::TempDir,
}

impl Drop for Site {
    fn drop(&mut self) {
        for server in &mut self.servers {
            server.kill().ok();
            server.wait().ok();
        }
    }
}

impl Site {
    /// `None` if the test cannot run. Later fragments do not reach the pod `no-fragments`.
    fn up(programs: &[&str]) -> Result<Option<Self>> {
        if !has_wire() {
            return Ok(None);
        }
        let lab = Lab::up(Pair::cluster(Wiring::CALICO).pod(Pod::new("no-fragments", "a")))?;
        let site = Self { name: programs.join("-"), lab, servers: Vec::new(), folder: tempfile::tempdir()? };
        for program in programs {
            if !site.shell("client", &format!("command -v {program}"))?.output()?.status.success() {
                podpath_tests::skip(program);
                return Ok(None);
            }
        }
        let unlucky = site.lab.ip("no-fragments")?;
        let delayed = Conditions::default().delay(Duration::from_millis(10));
        add_wire(&site.lab)?
            .set(delayed.drop_if(move |it| it.inner.later_fragment && it.inner.destination == unlucky));
        for protocol in ["tcp", "udp"] {
            site.lab
                .at("b")?
                .run(&format!("iptables-nft -I FORWARD -p {protocol} --dport {BLOCKED} -j DROP"))?;
        }
        Ok(Some(site))
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    /// It runs in the site's folder, and without the user's settings, such as a proxy.
    fn shell(&self, pod: &str, script: &str) -> Result<std::process::Command> {
        let mut command = self.lab.at(pod)?.command("bash");
        command.args(["-o", "pipefail", "-ec", script]).current_dir(self.path()).stdin(Stdio::null());
        command.env_clear().env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH")?));
        command.env("HOME", self.path()).env("WEB", self.lab.ip("web")?.to_string());
        Ok(command)
    }

    /// Starts a server in `web`, and waits until it listens on this TCP port.
    fn serve(&mut self, command: &str, port: u16) -> Result<()> {
        let log = self.path().join(format!("{port}.log"));
        let server = self.shell("web", &format!("exec {command} >{port}.log 2>&1"))?.spawn()?;
        self.servers.push(server);
        let began = Instant::now();
        while self.lab.at("web")?.run(&format!("ss -Hltn sport = :{port}"))?.is_empty() {
            ensure!(
                began.elapsed() < patience(),
                "`{command}` does not listen: {}",
                fs::read_to_string(&log)?
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Runs all the clients at once, and holds the report against their exit statuses.
    fn check(&self, cases: &[Case]) -> Result<()> {
        let recording = self.lab.record(&plain(), &["a", "b"], &[] as &[&str])?;
        in_parallel::<_, _, ()>(cases, |case| {
            let run = self.shell(case.pod, &case.command)?.env("PORT", case.port.to_string()).output()?;
            let said = [run.stdout, run.stderr].concat();
            let said = String::from_utf8_lossy(&said[said.len().saturating_sub(500)..]);
            ensure!(
                run.status.code() == Some(case.exit),
                "`{}` ended with {}: {said}",
                case.command,
                run.status
            );
            Ok(())
        })?;
        std::thread::sleep(Duration::from_millis(500));
        let files = recording.stop()?;
        keep(&self.name, &files)?;
        let report = report(&files)?;
        let mut wrong = Vec::new();
        for case in cases {
            let has_port = |flow: &&Value| flow["sport"] == case.port || flow["dport"] == case.port;
            let flows: Vec<_> = list(&report["flows"]).iter().filter(has_port).collect();
            if flows.is_empty() || !flows.iter().all(|flow| case.expect.allows(flow)) {
                let verdicts: Vec<_> = flows.into_iter().map(describe).collect();
                wrong.push(format!("`{}` is {:?}, not {verdicts:#?}", case.command, case.expect));
            }
        }
        ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
        Ok(())
    }
}

impl Expect {
    fn allows(self, flow: &Value) -> bool {
        let (delivered, verdict) = (outcome(flow) == "delivered", &flow["verdict"]);
        match self {
            Self::Delivered => delivered,
            Self::DeliveredButTlsFailed => delivered && verdict.to_string().contains("TLS"),
            Self::DeliveredOrResetByServer => {
                delivered || (outcome(flow) == "refused" && verdict["cause"] == "application")
            }
            Self::Failed(expected) => is_called_failed(flow) && outcome(flow) == expected,
        }
    }
}

const NGINX_CONF: &str = "
    user root root;
    daemon off;
    master_process off;
    pid nginx.pid;
    events {}
    http {
        access_log off;
        client_body_temp_path temp;
        proxy_temp_path temp;
        fastcgi_temp_path temp;
        uwsgi_temp_path temp;
        scgi_temp_path temp;
        client_max_body_size 0;
        reset_timedout_connection on;
        ssl_certificate_key key.pem;
        root .;
        server {
            listen 80;
            listen 443 ssl;
            ssl_certificate web.pem;
            location /slowly { alias large; limit_rate 100k; }
            location /reset { return 444; }
            location /silent { proxy_pass http://unix:silent.sock; }
            location /upload { proxy_pass http://127.0.0.1/accepted; }
            location /accepted { return 204; }
        }
        server { listen 444 ssl; ssl_certificate expired.pem; }
    }";

const FILES: &str = "
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out web.pem -subj /CN=web.test
    openssl x509 -in web.pem -signkey key.pem -days 0 -out expired.pem
    truncate -s 600 small; truncate -s 500K medium; truncate -s 50M large";

#[test]
fn curl_and_nginx() -> Result<()> {
    use Expect::*;
    let Some(mut site) = Site::up(&["curl", "nginx", "openssl"])? else { return Ok(()) };
    fs::write(site.path().join("nginx.conf"), NGINX_CONF)?;
    let made = site.shell("web", FILES)?.output()?;
    ensure!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let _silent = UnixListener::bind(site.path().join("silent.sock"))?;
    site.serve("nginx -p $PWD -c nginx.conf -e stderr", 444)?;

    let curl = |rest: &str| format!("curl -qsSf -m 60 --local-port $PORT --connect-to ::$WEB: {rest}");
    site.check(&[
        case(20_001, curl("http://web.test/small"), 0, Delivered),
        case(
            20_002,
            curl("http://web.test/small http://web.test/medium http://web.test/small"),
            0,
            Delivered,
        ),
        case(20_003, curl("--data-binary @medium http://web.test/upload"), 0, Delivered),
        case(20_004, curl("http://web.test/missing"), 22, Delivered),
        case(20_005, curl("http://web.test/large | head -c 20000"), 23, Delivered),
        case(20_006, curl("--max-time 3 http://web.test/slowly"), 28, Delivered),
        case(20_007, curl("--cacert web.pem https://web.test/medium"), 0, Delivered),
        case(20_008, curl("--cacert web.pem https://web.test/large | head -c 20000"), 23, Delivered),
        case(20_009, curl("--cacert web.pem https://other.test/small"), 60, DeliveredButTlsFailed),
        case(20_010, curl("--cacert expired.pem https://web.test:444/small"), 60, DeliveredButTlsFailed),
        case(20_011, curl("--max-time 4 http://web.test/silent"), 28, Failed("unanswered")),
        case(20_012, curl("--max-time 4 --cacert web.pem https://web.test/silent"), 28, Failed("unanswered")),
        case(20_013, curl("http://web.test/reset"), 56, Failed("refused")),
        case(20_014, curl("http://web.test:81/"), 7, Failed("refused")),
        case(20_015, curl(&format!("--max-time 3 http://web.test:{BLOCKED}/")), 28, Failed("dropped")),
    ])
}

#[test]
fn dig_and_dnsmasq() -> Result<()> {
    use Expect::*;
    let Some(mut site) = Site::up(&["dig", "dnsmasq"])? else { return Ok(()) };
    let large = format!("txt-record=large.test,{}\n", "x".repeat(250)).repeat(12);
    let conf = "no-resolv\nno-hosts\nedns-packet-max=4096\nhost-record=web.test,192.0.2.1\nlocal=/test/\n\
                server=/silent.test/127.0.0.1#5353\n";
    fs::write(site.path().join("dnsmasq.conf"), conf.to_owned() + &large)?;
    let _silent =
        site.lab.at("web")?.enter(|| UdpSocket::bind("127.0.0.1:5353").context("a silent server"))?;
    site.serve("dnsmasq --no-daemon --conf-file=dnsmasq.conf", 53)?;

    let dig = |rest: &str| format!("dig -b 0.0.0.0#$PORT @$WEB +tries=1 +time=10 +ignore {rest}");
    let fragmented = "+bufsize=4096 large.test TXT";
    site.check(&[
        case(20_001, dig("web.test | grep 192.0.2.1"), 0, Delivered),
        case(20_002, dig("missing.test | grep NXDOMAIN"), 0, Delivered),
        case(20_003, dig("+tcp large.test TXT"), 0, Delivered),
        case(20_004, dig(&format!("{fragmented} | grep 'rcvd: 3[0-9][0-9][0-9]'")), 0, Delivered),
        Case { pod: "no-fragments", ..case(20_005, dig("web.test"), 0, Delivered) },
        Case {
            pod: "no-fragments",
            ..case(20_006, dig(&format!("+time=3 {fragmented}")), 9, Failed("lost"))
        },
        case(20_007, dig("+time=3 silent.test"), 9, Failed("unanswered")),
        case(20_008, dig("-p 54 web.test"), 9, Failed("refused")),
        case(20_009, dig(&format!("+time=3 -p {BLOCKED} web.test")), 9, Failed("dropped")),
    ])
}

#[test]
fn iperf3() -> Result<()> {
    use Expect::*;
    let Some(mut site) = Site::up(&["iperf3"])? else { return Ok(()) };
    for port in 5201..=5204 {
        site.serve(&format!("iperf3 --server --port {port}"), port)?;
    }
    let iperf3 = |rest: &str| format!("iperf3 --client $WEB --port $PORT --time 2 {rest}");
    site.check(&[
        case(5201, iperf3("--bitrate 10M"), 0, DeliveredOrResetByServer),
        case(5202, iperf3("--bitrate 10M --reverse"), 0, Delivered),
        case(5203, iperf3("--udp --bitrate 200K"), 0, Delivered),
        case(5204, iperf3("--udp --bitrate 200K --reverse"), 0, Delivered),
        case(5205, iperf3(""), 1, Failed("refused")),
        case(BLOCKED, iperf3("--connect-timeout 3000"), 1, Failed("dropped")),
    ])
}
