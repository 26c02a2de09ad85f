"""What a vLLM request's id and params say of its place in a handoff."""

import re
from typing import Any

from vllm import envs
from vllm.v1.request import Request

from kvferry.connectors import Place

_SAMPLE = re.compile(r"([0-9]{1,9})_(.+)", re.DOTALL)
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
# The ids into which vLLM puts the header `X-Request-Id`.
_FROM_HEADER = re.compile(r"cmpl-(.+)-([0-9]{1,9})|(?:chatcmpl|generate-tokens)-(.+)", re.DOTALL)
# The param that names the one request of a response which the other params are meant for.
_FIRST_TURN = "kvferry_first_turn"
_ROUTERS_PREFIX = "___prefill_addr_"


def _without_suffix(request_id: str) -> str:
    has_none = envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    return request_id if has_none else _RANDOM_SUFFIX.sub("", request_id)


def _without_sample(name: str) -> tuple[str, int]:
    child = _SAMPLE.fullmatch(name)
    return (child[2], int(child[1])) if child else (name, 0)


def place_of(request_id: str) -> Place:
    """The same on two servers that got one call with one id."""
    name, sample = _without_sample(_without_suffix(request_id))
    if known := _FROM_HEADER.fullmatch(name):
        return Place(known[1] or known[3], int(known[2] or 0), sample)
    return Place(name, 0, sample)


def name_response(params: dict[str, Any], response_id: str, header: str | None) -> None:
    """Adds to the params of a call to `/v1/responses` what its requests' ids do not show."""
    params[_FIRST_TURN] = f"{response_id}_0"
    if header and not params.get("transfer_id"):
        params["transfer_id"] = header


def params_of(request: Request) -> dict[str, Any]:
    """The request's transfer params, as a connector should read them."""
    params = dict(request.kv_transfer_params or {})
    if not params:
        return params
    for flag in ("do_remote_decode", "do_remote_prefill"):
        params[flag] = bool(params.get(flag))
    # One that vLLM has rejected comes under an id of no use.
    if request.abort_immediately:
        return params
    name = _without_suffix(request.request_id)
    if params.get(_FIRST_TURN, name) != name:
        return {}  # It follows a tool's call, and no prefill has seen it.
    if not _FROM_HEADER.fullmatch(_without_sample(name)[0]) and not leads_to_decode(params):
        params.pop("remote_request_id", None)  # It repeats a header that prefill has ignored too.
    call = place_of(request.request_id).call
    # vllm-router's id is its own name for the handoff, and it sends decode no ticket.
    if call.startswith(_ROUTERS_PREFIX) and not params.get("transfer_id"):
        params["transfer_id"] = call
    return params


def asks_for_offer(params: dict[str, Any]) -> bool:
    """As the transfer connector reads them. It may keep any other request for a next turn."""
    decoder = params.get("remote_decoder")
    room = decoder.get("kv_request_id") if isinstance(decoder, dict) else None
    return bool(params.get("do_remote_decode") or (isinstance(room, str) and room))


def leads_to_decode(params: dict[str, Any]) -> bool:
    """Whether they are what the last turn's decode returned."""
    return asks_for_offer(params) and str(params.get("remote_request_id")).startswith("kvf1.")


def leads_to_kv(params: dict[str, Any]) -> bool:
    return any(map(params.get, ("kvferry_ticket", "remote_host", "remote_prefiller")))
