"""Joins SGLang through its registry of hooks. They do nothing unless kvferry is chosen.

SGLang shows a back end neither its tensors nor a request's tokens, so hooks pass those on.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST, KVClassType, TransferBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvferry.sglang import identity
from kvferry.sglang.manager import Directory, Manager
from kvferry.sglang.transfers import Receiver, Sender

_NAME = "kvferry"
_CLASSES = {
    KVClassType.MANAGER: Manager,
    KVClassType.SENDER: Sender,
    KVClassType.RECEIVER: Receiver,
    KVClassType.BOOTSTRAP_SERVER: Directory,
}


def _choose_class(stock: Callable[..., Any], backend: Any, kind: Any) -> Any:
    return _CLASSES[kind] if backend.value == _NAME and kind in _CLASSES else stock(backend, kind)


def _start(manager: Any, queue: Any) -> None:
    if isinstance(manager, Manager):
        manager.start(queue)


def _open_sender(is_made: bool, _queue: Any, req: Any, *_: Any, **__: Any) -> None:
    if is_made and isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.open(req)


def _open_receiver(entry: Any, *_: Any, **__: Any) -> None:
    if isinstance(entry.kv_receiver, Receiver):
        entry.kv_receiver.open(entry.req)
        if entry.is_rebootstrap:
            entry.kv_receiver.handoff.fail("a pause retracted it, and prefill is not asked again")


def _tell_of_refusal(is_refused: bool | None, _refuser: Any, req: Any) -> None:
    """The other server would otherwise wait for this request until its timeout."""
    manager = Manager.current
    if manager and is_refused is not False and req.bootstrap_host != FAKE_BOOTSTRAP_HOST:
        transfer = (Sender if manager.is_prefill else Receiver)(manager)
        transfer.open(req)
        transfer.abort()


_PREFILL = "disaggregation.prefill.PrefillBootstrapQueue"
_DECODE = "disaggregation.decode.DecodePreallocQueue"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_AFTER: dict[str, Callable[..., None]] = {
    f"{_PREFILL}._init_kv_manager": _start,
    f"{_DECODE}._init_kv_manager": _start,
    f"{_PREFILL}.create_sender": _open_sender,
    f"{_DECODE}._create_receiver_and_enqueue": _open_receiver,
    f"{_PREFILL}._check_if_req_exceed_kv_capacity": _tell_of_refusal,
    f"{_DECODE}._check_if_req_exceed_kv_capacity": _tell_of_refusal,
    "managers.scheduler.Scheduler.retire_unadmitted_request": _tell_of_refusal,
    f"{_UPDATER}._observe_weight_load": identity.weights_change,
    f"{_UPDATER}.begin_weight_update": identity.weights_change,
    "managers.scheduler.Scheduler.record_weight_version_change": identity.weights_named,
}
_AROUND: dict[str, Callable[..., Any]] = {
    "disaggregation.utils.get_kv_class": _choose_class,
    f"{_UPDATER}.update_weights_from_disk": identity.weights_reload,
}


def install() -> None:
    add_disagg_transfer_backend_choices([_NAME])
    # The enum is closed, and SGLang only ever looks a member up by its value.
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = _NAME.upper(), _NAME
    TransferBackend._value2member_map_[_NAME] = member

    for kind, hooks in ((HookType.AFTER, _AFTER), (HookType.AROUND, _AROUND)):
        for target, hook in hooks.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, kind)
            identity.HOOKS.add(f"sglang.srt.{target}")
