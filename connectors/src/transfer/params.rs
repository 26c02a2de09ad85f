//! What routers' transfer params ask of prefill and of decode.

use std::net::SocketAddr;

use kvferry_engine::{Error, ErrorKind, Ticket};
use serde_json::Value;

use super::trail::WayBack;
use super::{REMOTE_DECODE_KEY, REMOTE_PREFILL_KEY, TICKET_KEY, TRANSFER_MODE_KEY};
use crate::Params;

const HOST: &str = "remote_host";
const PORT: &str = "remote_port";
const REQUEST_ID: &str = "remote_request_id";
/// A prefill returns these only if it runs NixlConnector, with the address of its own side channel.
const NIXLS_BLOCKS: &str = "remote_block_ids";
/// Only a decode returns this, whichever connector it runs.
const DECODES_TOKENS: &str = "remote_num_tokens";
const ENGINE_ID: &str = "remote_engine_id";
const TP_SIZE: &str = "tp_size";
const TRANSFER_ID: &str = "transfer_id";
/// llm-d's tables for vLLM's offloading connector, and the name that it puts in both.
const DECODER: &str = "remote_decoder";
const PREFILLER: &str = "remote_prefiller";
const SHARED_ID: &str = "kv_request_id";

/// How a ticket begins.
const TICKET_PREFIX: &str = "kvf1.";
/// The longest name that DNS has.
const HOST_BYTES: usize = 253;

/// A router's wish that a prompt be offered.
pub(super) struct Order<'a> {
    /// The router's own name for the handoff.
    pub room: Option<&'a str>,
    /// Decode has been sent on its way already, whatever this instance's mode.
    pub is_concurrent: bool,
}

impl<'a> Order<'a> {
    pub fn read(params: &'a Params) -> Option<Self> {
        if let Some(room) = table(params, DECODER).and_then(|it| text(it, SHARED_ID)) {
            return Some(Self { room: Some(room), is_concurrent: true });
        }
        let room = text(params, TRANSFER_ID);
        is_set(params, REMOTE_DECODE_KEY).then_some(Self { room, is_concurrent: false })
    }
}

/// How an instance can find a prompt's KV.
pub(super) enum Lead<'a> {
    /// With the room in which its prefill keeps each sequence, if a router has named one.
    Ticket(Ticket, Option<&'a str>),
    Address {
        host: &'a str,
        port: u16,
        room: Option<&'a str>,
    },
    /// The last turn's decode holds a sequence with which the prompt may begin.
    Back(WayBack),
}

impl<'a> Lead<'a> {
    pub fn read(params: &'a Params) -> Result<Option<Self>, Error> {
        match params.get(TICKET_KEY) {
            Some(Value::String(ticket)) => {
                let pushes = text(params, TRANSFER_MODE_KEY) == Some("push");
                let room = text(params, TRANSFER_ID).filter(|_| pushes);
                return Ok(Some(Self::Ticket(ticket.parse()?, room)));
            }
            None | Some(Value::Null) => {}
            Some(_) => {
                return malformed(format!(
                    "`{TICKET_KEY}` must be the string that prefill returned"
                ));
            }
        }
        if let Some(prefiller) = table(params, PREFILLER) {
            let Some(room) = text(prefiller, SHARED_ID) else {
                return malformed(format!("`{PREFILLER}` needs the string `{SHARED_ID}`"));
            };
            Self::address(prefiller, Some(room))
        } else if !is_set(params, REMOTE_PREFILL_KEY) {
            Self::back(params)
        } else if has(params, HOST) && !has(params, NIXLS_BLOCKS) {
            Self::address(params, text(params, TRANSFER_ID).or(text(params, REQUEST_ID)))
        } else {
            malformed(format!(
                "`{REMOTE_PREFILL_KEY}` is set without `{TICKET_KEY}`, or a `{HOST}` that runs \
                 kvferry; pass on all of prefill's transfer params"
            ))
        }
    }

    fn back(params: &Params) -> Result<Option<Self>, Error> {
        let name = text(params, REQUEST_ID).unwrap_or_default();
        let is_from_decode = has(params, DECODES_TOKENS) || name.starts_with(TICKET_PREFIX);
        if !is_from_decode || Order::read(params).is_none() {
            return Ok(None);
        }
        let way_back = name.parse().map_err(|error: Error| {
            Error::new(
                error.kind(),
                format!("`{REQUEST_ID}` must be as decode returned it: {error}"),
            )
        })?;
        Ok(Some(Self::Back(way_back)))
    }

    fn address(params: &'a Params, room: Option<&'a str>) -> Result<Option<Self>, Error> {
        let Some(host) = text(params, HOST).filter(|host| host.len() <= HOST_BYTES) else {
            return malformed(format!("`{HOST}` must be an IP address or a host's name"));
        };
        let Some(port) = params.get(PORT).and_then(port) else {
            return malformed(format!("`{PORT}` must be a port from 1 to 65535"));
        };
        Ok(Some(Self::Address { host, port, room }))
    }
}

/// What prefill answers with a ticket. Without one, it tells decode not to wait.
pub(super) fn handoff(ticket: Option<&Ticket>) -> Params {
    let mut params = Params::new();
    params.insert(REMOTE_PREFILL_KEY.into(), ticket.is_some().into());
    params.insert(REMOTE_DECODE_KEY.into(), false.into());
    params.extend(ticket.map(|ticket| (TICKET_KEY.into(), ticket.to_string().into())));
    params
}

/// What makes a router send its later requests to both sides at once.
pub(super) fn invitation(address: SocketAddr, ranks: u32, room: &str, is_named: bool) -> Params {
    let pairs: [(&str, Value); 6] = [
        (TRANSFER_MODE_KEY, "push".into()),
        // The same after a restart: llm-d takes a new one as a reason to send to decode again.
        (ENGINE_ID, address.to_string().into()),
        (HOST, address.ip().to_string().into()),
        (PORT, address.port().into()),
        // Routers insist on it, and decode does not read it.
        (TP_SIZE, ranks.into()),
        (REQUEST_ID, room.into()),
    ];
    let named = is_named.then(|| (TRANSFER_ID, room.into()));
    pairs.into_iter().chain(named).map(|(key, value)| (key.into(), value)).collect()
}

/// What decode answers when it keeps its KV. Proxies pass on only NixlConnector's keys, and some
/// insist on these. Prefill needs only the request's id.
pub(super) fn way_back(way_back: &WayBack, ranks: u32) -> Params {
    let address = way_back.ticket.address();
    let pairs: [(&str, Value); 9] = [
        (REMOTE_PREFILL_KEY, false.into()),
        (REMOTE_DECODE_KEY, true.into()),
        (REQUEST_ID, way_back.to_string().into()),
        (DECODES_TOKENS, way_back.ticket.tokens().into()),
        (NIXLS_BLOCKS, vec![vec![0]].into()),
        (ENGINE_ID, address.to_string().into()),
        (HOST, address.ip().to_string().into()),
        (PORT, address.port().into()),
        (TP_SIZE, ranks.into()),
    ];
    pairs.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

fn has(params: &Params, key: &str) -> bool {
    params.get(key).is_some_and(|value| !value.is_null())
}

fn is_set(params: &Params, key: &str) -> bool {
    params.get(key) == Some(&Value::Bool(true))
}

fn text<'a>(params: &'a Params, key: &str) -> Option<&'a str> {
    params.get(key)?.as_str().filter(|text| !text.is_empty())
}

fn table<'a>(params: &'a Params, key: &str) -> Option<&'a Params> {
    params.get(key)?.as_object()
}

/// Some proxies turn every number into a float, and some into text.
fn port(value: &Value) -> Option<u16> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    (number.fract() == 0.0 && (1.0..=65535.0).contains(&number)).then_some(number as u16)
}

fn malformed<T>(cause: String) -> Result<T, Error> {
    Err(Error::new(ErrorKind::MalformedTicket, cause))
}
