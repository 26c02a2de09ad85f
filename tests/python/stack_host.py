"""A host that knows only public names. Its "model" writes each token's id as that token's KV."""

import pickle
import socket
import time

import numpy as np
from handoffs import PATIENCE_SECONDS

import kvferry
from kvferry.connectors import Instance, Stack, Tally, TokenRequest

BLOCK_TOKENS = 16
HEADS = 2
OFFER = {"do_remote_decode": True}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Host:
    def __init__(self, config=None, *, ranks=1, weights="1", **options):
        self.stack = Stack(config, **options)
        self.pools = [
            np.zeros((64, HEADS // ranks, BLOCK_TOKENS, 4), np.int32) for _ in range(ranks)
        ]
        groups = [kvferry.Group([kvferry.Attention("kv", kv)], BLOCK_TOKENS) for kv in self.pools]
        self.instance = Instance(groups[:1], ranks=ranks)
        self.scheduler = self.stack.scheduler(self.instance)
        self.scheduler.identify({"weights": weights})
        self.workers = [self.stack.worker(self.instance, rank) for rank in range(ranks)]
        for rank, worker in enumerate(self.workers):
            cache = kvferry.Cache("m", [groups[rank]], tp_rank=rank, tp_size=ranks)
            self.scheduler.absorb(worker.register(cache))
        self.free = list(range(64))
        self._tally, self._completions = Tally(ranks), {}

    def shutdown(self):
        for side in (*self.workers, self.scheduler):
            side.shutdown()

    def step(self, forward=lambda: None):
        metadata = self.scheduler.build_step()
        for worker in self.workers:
            worker.begin_step(metadata)
            worker.start_loads()
        forward()
        for worker in self.workers:
            worker.start_saves()
            output = pickle.loads(pickle.dumps(worker.poll()))
            self.scheduler.absorb(output.report)
            for completion in filter(None, map(self._tally.add, output.completions)):
                self.scheduler.completed(completion)
                self._completions[completion.request] = completion

    def until(self, answer):
        """Runs steps until `answer` gives something other than `None` or `False`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (found := answer()) is None or found is False:
            assert time.monotonic() < deadline
            self.step()
            time.sleep(0.001)
        return found

    def completion(self, request):
        return self.until(lambda: self._completions.pop(request.id, None))

    def has_completed(self, request):
        return request.id in self._completions

    def count(self, name, **labels):
        return sum(
            stat.value
            for stat in self.scheduler.stats()
            if stat.name == f"kvferry_connector_{name}" and labels.items() <= stat.labels.items()
        )

    def arrive(self, name, tokens, params=None, **options):
        request = TokenRequest(name, tokens, self.instance, **options)
        assert self.scheduler.arrived(request, params) == 0
        request.ids = list(tokens)
        request.table = [self.free.pop() for _ in range(0, len(tokens), BLOCK_TOKENS)]
        return request

    def start_load(self, request):
        tokens = self.until(lambda: self.scheduler.lookup(request))
        return self.scheduler.allocated(request, [request.table], tokens)

    def compute(self, request, start, end):
        """Checks what has been loaded or computed before `start`."""

        def forward():
            for token, value in enumerate(request.ids[:end]):
                block, slot = divmod(token, BLOCK_TOKENS)
                for pool in self.pools:
                    if token >= start:
                        pool[request.table[block], :, slot] = value
                    assert (pool[request.table[block], :, slot] == value).all()

        self.scheduler.computed(request, start, end, [request.table])
        self.step(forward)

    def finish(self, request):
        return self.scheduler.finished(request, [request.table], request.tokens)

    def serve(self, name, tokens, params=None, **options):
        """Returns the request, with the `sources` of its load, and the params for its client."""
        request = self.arrive(name, tokens, params, **options)
        request.sources = self.start_load(request)
        if request.sources:
            assert self.completion(request).outcome == "loaded"
        self.compute(request, sum(source.tokens for source in request.sources), request.tokens)
        finished = self.finish(request)
        request.blocks, request.params = finished.blocks, finished.params
        return request
