use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api::client;
use crate::{eventually, free_port, is_root, program};

/// Headless Chromium, driven over WebDriver. It is killed when dropped.
pub struct Browser {
    driver: Child,
    url: String,
    profile: TempDir,
}

impl Browser {
    /// `None` after reporting a skip.
    pub async fn start() -> Option<Self> {
        let (port, profile) = (free_port(), tempfile::tempdir().expect("a temporary folder"));
        let mut driver = Command::new(program("chromedriver")?);
        driver.arg(format!("--port={port}")).env("TMPDIR", profile.path()).process_group(0);
        let driver = driver.stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("chromedriver");
        let mut browser = Self { driver, url: format!("http://127.0.0.1:{port}"), profile };
        eventually(async || browser.try_send(Method::GET, "status", Value::Null).await).await;

        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server \
                     --hide-scrollbars --lang=en-US";
        let mut flags: Vec<_> = flags.split_whitespace().map(str::to_owned).collect();
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".to_owned());
        flags.push(format!("--user-data-dir={}", browser.profile.path().join("profile").display()));
        flags.extend(is_root().then(|| "--no-sandbox".to_owned()));
        let wanted =
            json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = browser.send("session", json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        browser.url += &format!("/session/{}", session["sessionId"].as_str().expect("a session"));
        browser.resize(1280, 900).await;
        Some(browser)
    }

    async fn try_send(&self, method: Method, command: &str, body: Value) -> Result<Value, String> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = client().request(method, format!("{}/{command}", self.url)).body(body);
        let answer = request.send().await.map_err(|error| error.to_string())?;
        let (is_success, text) = (answer.status().is_success(), answer.text().await.unwrap_or_default());
        let answer = serde_json::from_str::<Value>(&text).ok().filter(|_| is_success);
        answer.map(|mut answer| answer["value"].take()).ok_or(format!("{command}: {text}"))
    }

    async fn send(&self, command: &str, body: Value) -> Value {
        self.try_send(Method::POST, command, body).await.unwrap_or_else(|error| panic!("{error}"))
    }

    pub async fn open(&self, url: &str) {
        self.send("url", json!({ "url": url })).await;
    }

    pub async fn resize(&self, width: u64, height: u64) {
        let size = json!({ "width": width, "height": height, "deviceScaleFactor": 1.5, "mobile": false });
        self.send("goog/cdp/execute", json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size }))
            .await;
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.send("execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    /// Waits until an element is in sight and shows the text.
    pub async fn wait_for_text(&self, selector: &str, text: &str) {
        let shown = format!(
            "[...document.querySelectorAll({})].filter(one => one.checkVisibility()).map(one => one.innerText).join()",
            json!(selector)
        );
        eventually(async || match self.evaluate(&shown).await {
            found if found.as_str().is_some_and(|found| found.contains(text)) => Ok(()),
            found => Err(format!("{text:?} in {selector}, which shows {found}")),
        })
        .await;
    }

    /// Clicks as a person does, once the element is there and nothing covers it.
    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    /// A line feed presses Enter.
    pub async fn type_into(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": text })).await;
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        eventually(async || {
            let by = json!({ "using": "css selector", "value": selector });
            let found = self.try_send(Method::POST, "element", by).await?;
            let id = found["element-6066-11e4-a52e-4f735466cecf"].as_str().unwrap_or_default();
            self.try_send(Method::POST, &format!("element/{id}/{action}"), body.clone()).await
        })
        .await;
    }

    /// Errors of scripts and of the page's policy so far, but not refused requests.
    pub async fn errors(&self) -> Vec<Value> {
        let log = self.send("se/log", json!({ "type": "browser" })).await;
        log.as_array().into_iter().flatten().filter(|entry| entry["source"] != "network").cloned().collect()
    }

    /// The whole page at this width.
    pub async fn save_screenshot(&self, width: u64, path: &Path) {
        self.resize(width, 100).await;
        self.resize(
            width,
            self.evaluate("document.documentElement.scrollHeight").await.as_u64().unwrap_or(900),
        )
        .await;
        let png = self.try_send(Method::GET, "screenshot", Value::Null).await.expect("a screenshot");
        std::fs::write(path, BASE64_STANDARD.decode(png.as_str().unwrap_or_default()).expect("Base64"))
            .expect("a file");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &format!("kill -KILL -{}", self.driver.id())]).status();
        let _ = self.driver.wait();
    }
}
