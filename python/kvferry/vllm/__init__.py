"""`KvFerryConnector`: kvferry's connectors inside vLLM."""


def register() -> None:
    """Makes the connector's name known. vLLM calls this in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(
        "KvFerryConnector", "kvferry.vllm.connector", "KvFerryConnector"
    )
