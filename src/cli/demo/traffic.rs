//! The demo's callers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tokio::time::{sleep, timeout};

use super::Side;
use crate::cli::Failure;
use crate::sandbox::{Demo, DemoCall, Fault, StandIn};

pub const BATCH_LANE: &str = "batch";
const BUSY_FOR: Duration = Duration::from_hours(1);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Caller {
    demo: &'static Demo,
    base_url: String,
    client: Client<HttpConnector, Full<Bytes>>,
    serial: Arc<AtomicU64>,
}

impl Caller {
    pub fn new(stand_in: &'static StandIn, base_url: String) -> Self {
        // A connection for each call: nothing idle is held, and a failure is the call's own.
        let client = Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build_http();
        Self {
            demo: &stand_in.demo,
            base_url,
            client,
            serial: Arc::default(),
        }
    }

    /// Makes a new call of the burst's kind, up to `tries` times. True if it was answered.
    pub async fn insist(&self, tries: usize) -> bool {
        let serial = self.next();
        for tried in 0..tries {
            sleep(RETRY_PAUSE * tried as u32).await;
            if self
                .send(self.demo.calls[0], serial, None)
                .await
                .unwrap_or(false)
            {
                return true;
            }
        }
        false
    }

    /// A command that makes the burst's call.
    pub fn curl(&self) -> String {
        let (call, (name, value)) = (self.demo.calls[0], self.demo.credential);
        let data = call.body.map_or_default(|body| format!(" -d '{body}'"));
        format!(
            "curl -i -H '{name}: {value}'{data} '{}{}'",
            self.base_url, call.target
        )
        .replace("{n}", "1")
    }

    fn next(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed) + 1
    }

    async fn send(&self, call: DemoCall, serial: u64, lane: Option<&str>) -> Result<bool, Failure> {
        let fill = |text: &str| text.replace("{n}", &serial.to_string());
        let (url, (name, value)) = (
            format!("{}{}", self.base_url, fill(call.target)),
            self.demo.credential,
        );
        let mut request = match call.body {
            None => Request::get(url),
            Some(body) if body.starts_with('{') => {
                Request::post(url).header("content-type", "application/json")
            }
            Some(_) => {
                Request::post(url).header("content-type", "application/x-www-form-urlencoded")
            }
        };
        if let Some(lane) = lane {
            request = request.header("paceline-lane", lane);
        }
        let body = fill(call.body.unwrap_or_default());
        let response = self
            .client
            .request(request.header(name, value).body(body.into())?)
            .await?;
        let is_success = response.status().is_success();
        response.into_body().collect().await?;
        Ok(is_success)
    }
}

/// Gives the dashboard something to show: batches in the background, and a few calls beside them.
/// Each loop waits for its own calls, so the queue stays short.
pub async fn keep_busy(side: &Side) {
    let (caller, demo) = (&side.caller, side.caller.demo);
    side.vendor.inject(
        Fault::Drop
            .always()
            .share(0.02)
            .when(|call| call.key.is_some()),
    );
    let batches = async {
        loop {
            let size = fastrand::usize(demo.burst..=demo.burst * 2);
            join_all(
                (0..size).map(|_| caller.send(demo.calls[0], caller.next(), Some(BATCH_LANE))),
            )
            .await;
            sleep(Duration::from_millis(fastrand::u64(500..3_000))).await;
        }
    };
    let people = async {
        for &call in demo.calls.iter().cycle() {
            // Some ask for the same thing at the same time.
            let serial = caller.next();
            join_all((0..fastrand::u8(1..=2)).map(|_| caller.send(call, serial, None))).await;
            sleep(Duration::from_millis(fastrand::u64(300..1_500))).await;
        }
    };
    let _ = timeout(BUSY_FOR, async { tokio::join!(batches, people) }).await;
}
