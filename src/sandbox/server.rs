//! The way of a request through a stand-in: books, faults, the vendor, the reply.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{StatusCode, header};

use super::state::{Shared, pause};
use super::wire::Cutter;
use super::{Arrival, Call, Fault, Reply};

const LARGEST_BODY: usize = 64 << 20;
/// Lets half a body reach the caller before the reset that would discard it.
const BEFORE_RESET: Duration = Duration::from_millis(20);

pub(super) fn router(shared: Arc<Shared>) -> Router {
    type Books = State<Arc<Shared>>;
    Router::new()
        .route(
            "/_sandbox/tally",
            get(async |State(shared): Books| Json(shared.books.lock().tally.clone())),
        )
        .route(
            "/_sandbox/log",
            get(async |State(shared): Books| Json(shared.books.lock().log.clone())),
        )
        .fallback(handle)
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .with_state(shared)
}

/// Counts a call as open until it is dropped.
struct Open {
    shared: Arc<Shared>,
    key: Option<String>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.shared.books.lock().leave(self.key.as_deref());
    }
}

async fn handle(
    State(shared): State<Arc<Shared>>,
    Extension(cutter): Extension<Cutter>,
    request: Parts,
    body: Bytes,
) -> Response {
    let arrival = arrive(&shared, request, body);
    let open = Open {
        shared: shared.clone(),
        key: arrival.key.clone(),
    };
    let faults = shared.faults_for(&arrival);
    shared.books.lock().tally.faults += u64::from(!faults.is_empty());
    let work_time = shared
        .settings
        .delay
        .saturating_add(shared.up_to(shared.settings.spread));
    let mut call = Call {
        shared,
        arrival,
        work_time,
        failure: None,
    };

    let mut from_gateway = None;
    for fault in &faults {
        match fault {
            Fault::Reset => return cutter.cut().await,
            Fault::Gateway(reply) => from_gateway = Some(reply.clone()),
            Fault::Fail(reply) => call.failure = Some(reply.clone()),
            Fault::Slow(time) => call.work_time = call.work_time.saturating_add(*time),
            _ => {}
        }
    }
    let mut reply = match from_gateway {
        Some(reply) => {
            call.note(|_| {}, |entry| entry.status = Some(reply.status.as_u16()));
            reply
        }
        // A task of its own, because this future is dropped when the connection goes.
        None => match tokio::spawn(answer(call)).await {
            Ok(reply) => reply,
            Err(_) => return StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        },
    };

    let mut ending = Ending::Whole;
    for fault in &faults {
        match fault {
            Fault::Drop => return cutter.cut().await,
            Fault::Gzip => reply = reply.gzipped(),
            Fault::HalfThenStall => ending = Ending::Stall,
            Fault::HalfThenReset => ending = Ending::Reset(cutter.clone()),
            _ => {}
        }
    }
    respond(reply, ending, open)
}

fn arrive(shared: &Shared, request: Parts, body: Bytes) -> Arrival {
    let key = request.headers.get("idempotency-key");
    let mut arrival = Arrival {
        number: 0,
        at: shared.started.elapsed(),
        key: key.map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned()),
        method: request.method,
        target: request.uri.to_string(),
        headers: request.headers,
        body,
        ended: None,
        status: None,
        credits: 0,
        wrote: false,
        replayed: false,
    };
    shared
        .books
        .lock()
        .arrive(&mut arrival, shared.settings.log);
    arrival
}

async fn answer(call: Call) -> Reply {
    let shared = &call.shared;
    pause(shared.up_to(shared.settings.jitter)).await;
    let reply = shared.vendor.answer(&call).await;
    let status = reply.status.as_u16();
    call.note(
        |tally| {
            tally.refused += u64::from(reply.refusal);
            tally.served += u64::from(!reply.refusal && status < 400);
        },
        |entry| (entry.status, entry.ended) = (Some(status), Some(shared.started.elapsed())),
    );
    reply
}

enum Ending {
    Whole,
    Stall,
    Reset(Cutter),
}

fn respond(mut reply: Reply, ending: Ending, open: Open) -> Response {
    let shared = &open.shared;
    // hyper would read the system's clock for this.
    if !reply.headers.contains_key(header::DATE) {
        reply = reply.header("date", httpdate::HttpDate::from(UNIX_EPOCH + shared.now()));
    }
    for name in &shared.settings.hidden_headers {
        reply.headers.remove(name);
    }
    let body = match (reply.stream, &ending) {
        (None, Ending::Whole) => Body::from(reply.body),
        (None, _) => {
            reply
                .headers
                .insert(header::CONTENT_LENGTH, reply.body.len().into());
            let half = reply.body.slice(..reply.body.len() / 2);
            streamed(vec![half], Duration::ZERO, ending, open)
        }
        (Some((pieces, gap)), Ending::Whole) => streamed(pieces, gap, ending, open),
        (Some((mut pieces, gap)), _) => {
            pieces.truncate(pieces.len() / 2);
            streamed(pieces, gap, ending, open)
        }
    };
    let mut response = Response::new(body);
    *response.status_mut() = reply.status;
    *response.headers_mut() = reply.headers;
    response
}

fn streamed(pieces: Vec<Bytes>, gap: Duration, ending: Ending, open: Open) -> Body {
    let pieces = stream::unfold(
        (pieces.into_iter(), ending, open),
        move |(mut pieces, ending, open)| async move {
            let Some(piece) = pieces.next() else {
                return match ending {
                    Ending::Whole => None,
                    Ending::Stall => pending().await,
                    Ending::Reset(cutter) => {
                        pause(BEFORE_RESET).await;
                        cutter.cut().await
                    }
                };
            };
            pause(gap).await;
            open.shared.books.lock().tally.streamed_bytes += piece.len() as u64;
            Some((piece, (pieces, ending, open)))
        },
    );
    Body::from_stream(pieces.map(Ok::<_, !>))
}
