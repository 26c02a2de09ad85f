"""What vLLM carries between a connector's scheduler and its ranks."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


@dataclass
class Step(KVConnectorMetadata):
    message: bytes = b""


@dataclass
class Reports(KVConnectorWorkerMetadata, KVConnectorHandshakeMetadata):
    messages: list[bytes]

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.messages + other.messages)
