//! Headless Chromium in a network namespace with no link, driven over its debugging pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use anyhow::{Context, Result, ensure};
use podpath_lab::{Netns, Tools};
use serde_json::{Value, json};
use tempfile::TempDir;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --remote-debugging-pipe";

pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    /// All that the page has reported unasked.
    events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Result<Self> {
        let profile = tempfile::tempdir()?;
        let mut command = Netns::new(&Tools::default())?.command("sh");
        // It reads its orders from descriptor 3, and answers on 4.
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"]);
        command.args(FLAGS.split(' ')).arg(format!("--user-data-dir={}", profile.path().display()));
        command.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut browser =
            Self { child, answers, session: Value::Null, events: Vec::new(), _profile: profile };
        let target = browser.ask("Target.createTarget", json!({"url": "about:blank"}))?;
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        browser.session = browser.ask("Target.attachToTarget", attach)?["sessionId"].take();
        for domain in ["Page", "Network", "Runtime", "Log"] {
            browser.ask(&format!("{domain}.enable"), json!({}))?;
        }
        Ok(browser)
    }

    pub fn ask(&mut self, method: &str, params: Value) -> Result<Value> {
        let mut order = json!({"id": 1, "method": method, "params": params});
        if !self.session.is_null() {
            order["sessionId"] = self.session.clone();
        }
        self.child.stdin.as_ref().context("no pipe")?.write_all(format!("{order}\0").as_bytes())?;
        loop {
            let mut message = self.next()?;
            if message["id"] == 1 {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
        }
    }

    fn next(&mut self) -> Result<Value> {
        let mut bytes = Vec::new();
        self.answers.read_until(0, &mut bytes)?;
        let message: Value = serde_json::from_slice(bytes.strip_suffix(&[0]).context("Chromium has ended")?)?;
        // A dialog would keep the page waiting for ever.
        ensure!(message["method"] != "Page.javascriptDialogOpening", "the page opened a dialog");
        self.events.extend(message.get("method").map(|_| message.clone()));
        Ok(message)
    }

    pub fn open(&mut self, file: &Path) -> Result<()> {
        self.events.clear();
        self.ask("Page.navigate", json!({"url": format!("file://{}", file.display())}))?;
        while self.eval("location.protocol + document.readyState")? != "file:complete" {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        Ok(())
    }

    pub fn eval(&mut self, script: &str) -> Result<Value> {
        let mut answer =
            self.ask("Runtime.evaluate", json!({"expression": script, "returnByValue": true}))?;
        ensure!(answer["exceptionDetails"].is_null(), "{script}: {}", answer["exceptionDetails"]);
        Ok(answer["result"]["value"].take())
    }

    /// The text of each element that the selector picks and that can be seen.
    pub fn shown(&mut self, selector: &str) -> Result<Vec<String>> {
        let all = format!("[...document.querySelectorAll({selector:?})]");
        let texts =
            self.eval(&format!("{all}.filter(it => it.checkVisibility()).map(it => it.textContent)"))?;
        Ok(serde_json::from_value(texts)?)
    }

    pub fn press(&mut self, key: &str, code: u32, text: &str) -> Result<()> {
        for kind in ["keyDown", "keyUp"] {
            let event = json!({"type": kind, "key": key, "windowsVirtualKeyCode": code, "text": text});
            self.ask("Input.dispatchKeyEvent", event)?;
        }
        Ok(())
    }

    pub fn events(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["method"] == method).map(|event| &event["params"]).collect()
    }
}

impl Drop for Browser {
    /// Chromium ends, with all of its processes, when its pipe closes.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.child.wait().ok();
    }
}
