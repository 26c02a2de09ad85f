"""Wraps those of vLLM's internals whose events it does not tell a connector of."""

# Every vLLM process imports this, whether or not it uses kvferry, so it imports little itself.
from __future__ import annotations

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from kvferry._errors import ConfigError, of_kind

if TYPE_CHECKING:
    from kvferry.vllm.scheduler import InScheduler as Listener

_CORE = "vllm.v1.engine.core:EngineCore"
_EXECUTOR = "vllm.v1.executor.abstract:Executor"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# vLLM's own calls on its ranks that write weights, and those that trainers' extensions usually add.
_WRITES_WEIGHTS = re.compile("(start|update|finish|load|reset).*weight")
_LEAVES_THEM_HALF_WRITTEN = ("start_weight_update", "start_draft_weight_update", "update_weights")
_UPDATE_CALLS = (*_LEAVES_THEM_HALF_WRITTEN, "finish_weight_update", "reset_weights")
_FAILING_REQUESTS = "encoder_cache_mismatch_reqs"


@functools.cache
def watch_configs() -> None:
    """Models rewrite their config as they are built, so its facets are read before that."""
    executor = pkgutil.resolve_name(_EXECUTOR)
    build = executor.__init__

    @functools.wraps(build)
    def remember_and_build(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if _uses_kvferry(vllm_config):
            from kvferry.vllm import facets

            facets.remember(vllm_config)
        build(self, vllm_config, *args, **kwargs)

    executor.__init__ = remember_and_build


@functools.cache
def watch_responses() -> None:
    """`/v1/responses` keeps `X-Request-Id` from its engine, and a router gives no other id."""
    if "vllm.entrypoints.generate.base.serving" not in sys.modules:
        return  # This process serves no HTTP.
    try:
        create = _expect(_RESPONSES, "create_responses", "request", "raw_request")
    except ConfigError:
        return  # If kvferry is in use, `check` says so.

    @functools.wraps(create)
    async def name_and_create(self: Any, request: Any, raw_request: Any = None) -> Any:
        if request.kv_transfer_params and _uses_kvferry(self.engine_client.vllm_config):
            from kvferry.vllm import routing

            header = raw_request and raw_request.headers.get("X-Request-Id")
            routing.name_response(request.kv_transfer_params, request.request_id, header)
        return await create(self, request, raw_request)

    pkgutil.resolve_name(_RESPONSES).create_responses = name_and_create


def _uses_kvferry(vllm_config: Any) -> bool:
    return "kvferry" in repr(vllm_config.kv_transfer_config).lower()


def listen(manager: Any, listener: Listener) -> None:
    """Tells `listener` of the scheduler that has `manager`, and of that scheduler's engine."""
    _install()
    manager.kvferry_listeners = [*getattr(manager, "kvferry_listeners", ()), listener]


def watch_shortages(manager: Any, make_room: Callable[[Any], None]) -> None:
    """Tells of each request for which `manager` lacks blocks. Its own hook skips any with a hit."""
    allocate = manager.allocate_slots

    @functools.wraps(allocate)
    def allocate_or_tell(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (blocks := allocate(request, *args, **kwargs)) is None:
            make_room(request)
        return blocks

    manager.allocate_slots = allocate_or_tell


@contextmanager
def _collective_rpc(
    listener: Listener, core: Any, method: Any, args: Any, kwargs: Any
) -> Iterator[None]:
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    if not _WRITES_WEIGHTS.search(name):
        if not _is_vllms(method):
            listener.identity.unknown_call_made()
        yield
        return
    goes_on = name in ("update_weights", "finish_weight_update")
    of_drafter = listener.identity.is_updating_drafter if goes_on else "draft" in name
    # A call that fails may have written some of them.
    listener.identity.weights_changed(of_drafter)
    yield
    given = dict(zip(("weights_iterator", "weights_path"), args, strict=False)) | (kwargs or {})
    if name == "reload_weights" and given.get("weights_iterator") is None:
        listener.identity.weights_reloaded(given.get("weights_path"))
    elif name not in _LEAVES_THEM_HALF_WRITTEN:
        listener.identity.weights_settled(core.compute_weight_checksums)
    # Media's embeddings are of the old weights too, but a running request may count on them.
    if name not in _LEAVES_THEM_HALF_WRITTEN and not core.scheduler.has_unfinished_requests():
        core.reset_encoder_cache()


def _is_vllms(method: Any) -> bool:
    """Whether the ranks run only vLLM's own code for it. An extension is one more base class."""
    bases = pkgutil.resolve_name(_WORKER).__mro__
    own = (vars(base) for base in bases if base.__module__.startswith("vllm."))
    return isinstance(method, str) and method != "apply_model" and any(method in it for it in own)


@contextmanager
def _sleep(listener: Listener, core: Any, level: int) -> Iterator[None]:
    yield
    if level >= 2:  # It discards the weights.
        listener.identity.weights_changed()


@contextmanager
def _set_weight_version(listener: Listener, core: Any, weight_version: str) -> Iterator[None]:
    yield
    listener.identity.weights_named(weight_version)


@contextmanager
def _add_lora(listener: Listener, core: Any, lora_request: Any) -> Iterator[None]:
    yield
    listener.identity.adapter_loaded(lora_request)


@contextmanager
def _remove_lora(listener: Listener, core: Any, lora_id: int) -> Iterator[None]:
    yield
    listener.identity.adapter_removed(lora_id)


@contextmanager
def _set_pause_state(listener: Listener, scheduler: Any, pause_state: Any) -> Iterator[None]:
    yield
    listener.set_paused(pause_state != type(pause_state).UNPAUSED)


@contextmanager
def _reset_prefix_cache(
    listener: Listener, scheduler: Any, reset_running_requests: bool
) -> Iterator[None]:
    listener.end_kept_holds()
    if reset_running_requests:
        listener.end_streams()
    yield


@contextmanager
def _update_from_output(listener: Listener, scheduler: Any) -> Iterator[None]:
    listener.reset_connectors = scheduler.reset_connector_cache
    getattr(scheduler, _FAILING_REQUESTS).update(listener.doomed)
    listener.doomed.clear()
    yield


# Each is named after the method that it surrounds, and takes some of that method's arguments.
_HOOKS: list[tuple[str, Callable[..., Any]]] = [
    (_CORE, _collective_rpc),
    (_CORE, _sleep),
    (_CORE, _set_weight_version),
    (_CORE, _add_lora),
    (_CORE, _remove_lora),
    (_SCHEDULER, _set_pause_state),
    (_SCHEDULER, _reset_prefix_cache),
    (_SCHEDULER, _update_from_output),
]


@functools.cache
def _install() -> None:
    check()
    for owner, hook in _HOOKS:
        _surround(owner, hook)


def check() -> None:
    """Refuses a vLLM in which weights could change unnoticed."""
    for owner, hook in _HOOKS:
        _expect(owner, _method_of(hook), *_arguments_of(hook))
    _expect(_EXECUTOR, "__init__", "vllm_config")
    _expect(_RESPONSES, "create_responses", "request", "raw_request")
    _expect(_CORE, "compute_weight_checksums")
    _expect(_CORE, "reset_encoder_cache")
    _expect(_SCHEDULER, "reset_connector_cache")
    _expect(_MANAGER, "allocate_slots", "request")
    _expect(_MANAGER, "evict_blocks", "block_ids")
    _expect(_WORKER, "reload_weights", "weights_iterator", "weights_path")
    for name in _UPDATE_CALLS:
        _expect(_WORKER, name)
    if _FAILING_REQUESTS not in inspect.unwrap(_expect(_SCHEDULER, "__init__")).__code__.co_names:
        raise _unexpected(_SCHEDULER, _FAILING_REQUESTS)


def _expect(owner: str, name: str, *arguments: str) -> Any:
    try:
        method = pkgutil.resolve_name(f"{owner}.{name}")
        inspect.signature(method).bind_partial(**dict.fromkeys(arguments))
    except (AttributeError, ImportError, TypeError) as cause:
        raise _unexpected(owner, f"{name}({', '.join(arguments)})") from cause
    return method


def _unexpected(owner: str, member: str) -> Exception:
    message = f"KvFerryConnector: this vLLM has no `{owner}.{member}`; use vLLM 0.35"
    return of_kind("config", "fix_config", message)


def _method_of(hook: Callable[..., Any]) -> str:
    return hook.__name__.removeprefix("_")


def _arguments_of(hook: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(hook).parameters)[2:]


def _surround(owner: str, hook: Callable[..., Any]) -> None:
    original, wanted = _expect(owner, _method_of(hook)), _arguments_of(hook)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def surrounded(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An engine calls its ranks before it has a scheduler.
        scheduler = self if owner == _SCHEDULER else getattr(self, "scheduler", None)
        listeners = getattr(getattr(scheduler, "kv_cache_manager", None), "kvferry_listeners", ())
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        with ExitStack() as stack:
            for listener in listeners:
                stack.enter_context(hook(listener, self, *map(given.arguments.get, wanted)))
            return original(self, *args, **kwargs)

    setattr(pkgutil.resolve_name(owner), _method_of(hook), surrounded)
