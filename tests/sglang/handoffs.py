"""A prefill and a decode server, and what the tests ask of them."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import requests
from servers import PATIENCE_SECONDS, Server, eventually, generation

import kvferry

ROOMS = itertools.count(1000)
BACKGROUND = ThreadPoolExecutor(32)


class Side(Server):
    def __init__(self, mode, model, *flags, config=None, **options):
        choice = ("--disaggregation-mode", mode, "--disaggregation-transfer-backend", "kvferry")
        super().__init__(model, *choice, *flags, **options)
        if config is not None:
            self.configure({"metrics_listen": f"127.0.0.1:{self.spare_port}"} | config)

    def counter(self, name, rank=0):
        """The sum over its labels. The server needs a `config`."""
        url = f"http://127.0.0.1:{self.spare_port + 1 + rank}/metrics"
        text = requests.get(url, timeout=PATIENCE_SECONDS).text
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))

    def statuses(self):
        """Of each engine that makes offers or claims, since its last start."""
        log = self.log_text().rpartition("server_args=")[2]
        with kvferry.Engine({"transports": ["tcp"]}) as engine:
            addresses = re.findall(r"kvferry listens at (\S+)", log)
            return [engine.inspect(address)["status"] for address in addresses]

    def count(self, what):
        statuses = self.statuses()
        assert statuses
        return sum(status[f"{what}_count"] for status in statuses)

    def assert_empty(self):
        eventually(lambda: [self.count(what) for what in ("hold", "claim", "pull")], [0, 0, 0])
        eventually(self.used_tokens, 0)


def meeting(prefill, room=None):
    """What a router adds to a request."""
    room = next(ROOMS) if room is None else room
    where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
    return where | {"bootstrap_room": room}


def begin(server, prompt, **fields):
    """The future of a server's response."""
    return BACKGROUND.submit(server.post, "/generate", generation(prompt, **fields))


def answer_of(future):
    response = future.result()
    assert response.ok, response.text
    return response.json()


def failure_of(future):
    response = future.result()
    assert not response.ok, response.text
    return response.text


def hand_over(prefill, decode, prompt, room=None, **fields):
    """Decode's answer, with the test as the router."""
    fields |= meeting(prefill, room)
    futures = [begin(server, prompt, **fields) for server in (decode, prefill)]
    answer, _ = map(answer_of, futures)
    return answer
