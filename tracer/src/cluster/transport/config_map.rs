//! `--image`: requests and replies pass through a ConfigMap, so that only the API server has to be reachable.
//! Each side writes its own key, with the number of the exchange, and clears the other's.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::{BoxFuture, select_ok};
use serde_json::json;
use tokio::time::sleep;

use super::Channel;
use crate::cluster::api::{Api, ApiError, Resource, text};

/// The keys are the same in every release, so that two versions can exchange a `Hello`.
const REQUEST: &str = "order";
const REPLY: &str = "reply";
/// Every API server's certificate has this name.
const SERVER_NAME: &str = "kubernetes.default.svc";

pub struct ConfigMapChannel {
    api: Api,
    path: String,
    number: u64,
}

impl ConfigMapChannel {
    pub fn new(api: Api, namespace: &str, name: &str) -> Self {
        Self { api, path: format!("{}/{name}", Resource::CONFIG_MAPS.path(Some(namespace))), number: 0 }
    }

    /// The agent's end. The API server's Service needs kube-proxy, which may be what is broken, so the servers'
    /// own addresses are tried as well.
    pub async fn from_inside(name: &str, servers: &[SocketAddr]) -> Result<Self> {
        let config = kube::Config::incluster().context("this is not a pod with a service account")?;
        let direct = servers.iter().filter_map(|server| format!("https://{server}").parse().ok());
        let urls: Vec<http::Uri> = direct.chain([config.cluster_url.clone()]).collect();
        let reach = |url| {
            let mut config = config.clone();
            (config.cluster_url, config.tls_server_name) = (url, Some(SERVER_NAME.to_owned()));
            Box::pin(async move {
                let namespace = config.default_namespace.clone();
                let config_map = Self::new(Api::new(config.into())?, &namespace, name);
                // A new role takes a moment to apply.
                for _ in 0..20 {
                    match config_map.api.get(&config_map.path).await {
                        Err(ApiError::Refused(403, _)) => sleep(Duration::from_millis(250)).await,
                        result => return result.map(|_| config_map),
                    }
                }
                config_map.api.get(&config_map.path).await.map(|_| config_map)
            })
        };
        Ok(select_ok(urls.into_iter().map(reach)).await.context("cannot read its requests")?.0)
    }

    /// None when the check has deleted the ConfigMap.
    pub async fn next_request(&mut self) -> Option<String> {
        self.number += 1;
        self.receive(REQUEST).await.ok()
    }

    pub async fn reply(&self, reply: &str) -> Result<(), ApiError> {
        self.send(REPLY, reply, REQUEST).await
    }

    async fn send(&self, key: &str, message: &str, clear: &str) -> Result<(), ApiError> {
        let patch = json!({"data": {key: format!("{} {message}", self.number), clear: null}});
        self.api.merge(&self.path, &patch).await.map(drop)
    }

    async fn receive(&self, key: &str) -> Result<String, ApiError> {
        let (pointer, number) = (format!("/data/{key}"), format!("{} ", self.number));
        let mut pause = Duration::from_millis(50);
        loop {
            match self.api.get(&self.path).await {
                Ok(map) => {
                    if let Some(message) = text(&map, &pointer).strip_prefix(&number) {
                        return Ok(message.to_owned());
                    }
                }
                Err(error @ ApiError::Refused(..500, _)) => return Err(error),
                // The caller's time limit ends an outage.
                Err(_) => {}
            }
            sleep(pause).await;
            pause = (pause * 5 / 4).min(Duration::from_secs(1));
        }
    }
}

impl Channel for ConfigMapChannel {
    fn exchange(&mut self, request: String) -> BoxFuture<'_, Result<String>> {
        Box::pin(async move {
            self.number += 1;
            self.send(REQUEST, &request, REPLY).await?;
            Ok(self.receive(REPLY).await?)
        })
    }
}
