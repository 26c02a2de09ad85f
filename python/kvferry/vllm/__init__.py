"""`KvFerryConnector`: kvferry's connectors inside vLLM."""

import os

_SIDE_CHANNEL_HOST = "VLLM_NIXL_SIDE_CHANNEL_HOST"
# Its value in the scheduler's process. Ray's executor passes any variable to the ranks but that.
_SCHEDULERS_HOST = "_KVFERRY_SCHEDULERS_HOST"


def register() -> None:
    """Makes the connector's name known. vLLM calls this in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvferry.vllm import hooks

    hooks.watch_configs()
    hooks.watch_responses()
    KVConnectorFactory.register_connector(
        "KvFerryConnector", "kvferry.vllm.connector", "KvFerryConnector"
    )
    if _SIDE_CHANNEL_HOST in os.environ:
        os.environ.setdefault(_SCHEDULERS_HOST, os.environ[_SIDE_CHANNEL_HOST])


def __getattr__(name: str) -> type:
    """The connector, for `kv_connector_module_path`. Dynamo and Ray Serve insist on NIXL's name.

    Both names give one class, since vLLM's MultiConnector looks statistics up by the class's name.
    """
    if name not in ("KvFerryConnector", "NixlConnector"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvferry.vllm.connector import KvFerryConnector

    return KvFerryConnector
