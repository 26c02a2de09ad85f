"""HiCache's storage class, in real servers."""

import json

import pytest
import requests
from handoffs import Side, hand_over
from prometheus_client.parser import text_string_to_metric_families
from servers import (
    EAGLE,
    MAMBA_RADIX,
    MODELS,
    PATIENCE_SECONDS,
    Server,
    assert_same,
    eventually,
    new_prompt,
    running,
)

CLASS = {
    "backend_name": "kvferry",
    "module_path": "kvferry.sglang.hicache",
    "class_name": "KvFerryStorage",
    "interface_v1": 1,
}
# Three chunks of prefill. All of it but the last page's few tokens can be a hit.
LENGTH, STORED = 645, 640


class Caching(Server):
    """Its timeouts are so long that a loaded machine causes no miss."""

    def __init__(self, model, *flags, folder=None, peers=(), listens=False, ranks=1):
        super().__init__(
            model,
            *("--enable-hierarchical-cache", "--hicache-ratio", 2),
            *("--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct"),
            *("--hicache-storage-backend", "dynamic"),
            *("--hicache-storage-prefetch-policy", "wait_complete"),
            "--hicache-storage-backend-extra-config",
            json.dumps(CLASS | {"prefetch_threshold": 16}),
            *flags,
        )
        self.ranks, self.metrics_port = ranks, self.spare_port + 20
        store = {"kind": "offload", "size": "64MiB", "ask_timeout": "1m", "load_timeout": "1m"}
        store |= {"disk": {"path": str(folder), "size": "256MiB"}} if folder else {}
        store |= {"peers": [f"127.0.0.1:{peer.spare_port}" for peer in peers]}
        config = {"connectors": [store], "metrics_listen": f"127.0.0.1:{self.metrics_port}"}
        self.configure(config | ({"listen": f"127.0.0.1:{self.spare_port}"} if listens else {}))

    def metric(self, name, **labels):
        """Summed over its ranks."""
        urls = [f"http://127.0.0.1:{self.metrics_port + 1 + rank}" for rank in range(self.ranks)]
        texts = [requests.get(f"{url}/metrics", timeout=PATIENCE_SECONDS).text for url in urls]
        return sum(
            sample.value
            for text in texts
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"kvferry_connector_{name}"
            and labels.items() <= sample.labels.items()
        )

    def computes(self, prompt, blocks, tier="disk_", **fields):
        """It loads nothing, and then stores so many blocks over all its ranks and pools."""
        before = self.metric(f"{tier}saved_blocks_total")
        answer = self.generate(prompt, **fields)
        assert answer["meta_info"]["cached_tokens"] == 0
        eventually(lambda: self.metric(f"{tier}saved_blocks_total") - before >= blocks, True)
        return answer

    def loads_from_store(self, prompt, reference, tokens=STORED, **fields):
        answer = self.generate(prompt, **fields)
        details = answer["meta_info"]["cached_tokens_details"] or {}
        assert (details.get("storage"), answer["meta_info"]["cached_tokens"]) == (tokens, tokens)
        assert_same(answer, reference)


def test_a_prefix_outlives_a_kill_and_a_damaged_record_is_computed_and_stored_again(tmp_path):
    server, prompt, other = (
        Caching("llama", folder=tmp_path),
        new_prompt(LENGTH),
        new_prompt(LENGTH),
    )
    with running(server):
        answer = server.computes(prompt, 40)
        second = server.computes(other, 40)
        server.restart()
        # In two steps, so that one lookup starts in the middle of a sequence.
        server.generate(prompt[:200])
        found = server.generate(prompt)
        details = found["meta_info"]["cached_tokens_details"]
        assert (details["device"], details["storage"]) == (192, STORED - 192)
        assert_same(found, answer)
        assert server.metric("fetched_tokens_total", tier="disk") == STORED
        # Another tenant's keys are others.
        server.computes(prompt, 40, cache_salt="tenant")

        server.kill()
        damage_record(tmp_path, 40 + 10)
        server.restart()
        server.loads_from_store(other, second, 10 * 16)
        assert server.metric("disk_lost_blocks_total", reason="damaged") == 1
        eventually(lambda: server.metric("disk_saved_blocks_total"), 1)
        server.restart()
        server.loads_from_store(other, second)
        server.loads_from_store(prompt, answer)


def damage_record(folder, index):
    """Flips a byte of the payload before that trailer, counting in the order of writing."""
    for file in sorted(folder.glob("*.kvf")):
        content = bytearray(file.read_bytes())
        description, trailers = bytes(content[24:56]), []
        while (at := content.find(description, trailers[-1] + 1 if trailers else 56)) > 0:
            trailers.append(at)
        if index < len(trailers):
            content[trailers[index] - 8192] ^= 1
            file.write_bytes(content)
            return
        index -= len(trailers)
    pytest.fail("the folder has too few records")


def test_one_folder_serves_another_layout_or_split_but_no_other_dtype_or_weights(tmp_path):
    """The replay of sgl-project/sglang#33268, where a run reused the pages of another dtype."""
    prompt, first = new_prompt(LENGTH), Caching("llama", "--dtype", "bfloat16", folder=tmp_path)
    with running(first):
        halves = first.computes(prompt, 40)
    # Their pages are as long as the first's, but for the last one's. A CPU has no fp8 cache.
    strangers = [
        Caching("llama", "--dtype", "float16", folder=tmp_path),
        Caching("retrained", "--dtype", "bfloat16", folder=tmp_path),
        Caching("llama", "--kv-cache-dtype", "bf16", folder=tmp_path),
        Caching("llama", folder=tmp_path),
    ]
    with running(*strangers):
        *_, answer = [server.computes(prompt, 40) for server in strangers]
    heirs = [
        Caching("llama", "--hicache-mem-layout", "layer_first", folder=tmp_path),
        Caching("llama", "--tp-size", 2, folder=tmp_path),
        Caching("llama", "--pp-size", 2, folder=tmp_path),
    ]
    with running(first, *heirs):
        for server in heirs:
            server.loads_from_store(prompt, answer)
        first.loads_from_store(prompt, halves)


def test_each_rank_loads_its_own_heads_from_a_peer():
    holder = Caching("llama", "--tp-size", 2, listens=True, ranks=2)
    asker = Caching("llama", "--tp-size", 2, peers=[holder], ranks=2)
    prompt = new_prompt(LENGTH)
    with running(holder), running(asker):
        answer = holder.computes(prompt, 2 * 40, tier="")
        asker.loads_from_store(prompt, answer)
        assert asker.metric("fetched_tokens_total", tier="peer") == 2 * STORED
        holder.kill()
        asker.computes(new_prompt(LENGTH), 2 * 40, tier="")


def test_every_rank_loads_the_latents_that_the_first_has_stored(tmp_path):
    on_disk = Caching("mla", "--tp-size", 2, folder=tmp_path, ranks=2)
    in_memory = Caching("mla", "--tp-size", 2, listens=True, ranks=2)
    prompt = new_prompt(LENGTH)
    with running(on_disk, in_memory):
        answer = on_disk.computes(prompt, 40)
        on_disk.restart()
        on_disk.loads_from_store(prompt, answer)
        assert on_disk.metric("disk_saved_blocks_total") == 0

        in_memory.computes(prompt, 40, tier="")
        in_memory.flush_cache()
        in_memory.loads_from_store(prompt, answer)


@pytest.mark.parametrize(
    "flags", [("--dp-size", 2), ("--tp-size", 2, "--attn-dp-size", 2)], ids=str
)
def test_data_parallel_ranks_load_from_each_other(flags):
    server, prompt = Caching("qwen", *flags, listens=True, ranks=2), new_prompt(LENGTH)
    with running(server):
        answer = server.computes(prompt, 40, tier="", routed_dp_rank=0)
        server.loads_from_store(prompt, answer, routed_dp_rank=1)


@pytest.mark.parametrize(
    ("model", "flags", "blocks", "tokens"),
    [
        pytest.param("llama", ("--page-size", 1), 645, 644, id="pages of a token"),
        pytest.param("window", (), 42, STORED, id="windows"),
        pytest.param("llama", EAGLE, 80, STORED, id="drafts"),
        pytest.param("mamba", MAMBA_RADIX, 646, 512, id="states"),
        pytest.param(
            "llama", ("--hicache-host-memory-mode", "buffer_only"), 40, STORED, id="buffer"
        ),
    ],
)
def test_each_kind_of_cache_comes_from_a_peers_disk(tmp_path, model, flags, blocks, tokens):
    holder = Caching(model, *flags, folder=tmp_path, listens=True)
    asker, prompt = Caching(model, *flags, peers=[holder]), new_prompt(LENGTH)
    with running(holder):
        answer = holder.computes(prompt, blocks)
        holder.flush_cache()
        eventually(
            lambda: holder.metric("disk_saved_blocks_total"), holder.metric("saved_blocks_total")
        )
        holder.restart()
        with running(asker):
            asker.loads_from_store(prompt, answer, tokens)
        holder.loads_from_store(prompt, answer, tokens)


def test_a_prefill_hands_over_what_it_has_loaded_from_its_store(tmp_path):
    role = ("--disaggregation-mode", "prefill", "--disaggregation-transfer-backend", "kvferry")
    prefill = Caching("llama", *role, "--tp-size", 2, folder=tmp_path, listens=True, ranks=2)
    decode, prompt = Side("decode", "llama"), new_prompt(LENGTH)
    with running(prefill, decode):
        computed = hand_over(prefill, decode, prompt)
        eventually(lambda: prefill.metric("disk_saved_blocks_total"), 2 * 40)
        prefill.flush_cache()
        assert_same(hand_over(prefill, decode, prompt), computed)
        assert prefill.metric("loaded_tokens_total") == 2 * STORED


def test_kv_is_stored_only_under_the_weights_that_computed_all_of_it(tmp_path):
    server, prompt = Caching("llama", folder=tmp_path), new_prompt(LENGTH)

    def load_weights(model, flush_cache):
        order = {"model_path": str(MODELS / model), "flush_cache": flush_cache}
        assert server.post("/update_weights_from_disk", order).ok

    with running(server):
        before = server.computes(prompt, 40)
        server.flush_cache()
        server.generate(prompt[:200])
        load_weights("retrained", flush_cache=False)
        # SGLang goes on from the former weights' prefix.
        assert server.generate(prompt)["meta_info"]["cached_tokens"] == 192
        eventually(lambda: "pages failed" in server.log_text(), True)
        assert server.metric("saved_blocks_total") == 40

        server.flush_cache()
        after = server.computes(prompt, 40)
        for model, answer in [("llama", before), ("retrained", after)]:
            load_weights(model, flush_cache=True)
            server.loads_from_store(prompt, answer)
        server.computes(new_prompt(LENGTH), 40)


def test_a_rank_that_could_never_load_anything_keeps_its_server_from_starting():
    server = Caching("mla", "--tp-size", 2)
    with pytest.raises(AssertionError, match="did not start"), running(server):
        pass
    assert "needs a `disk` or a port in `listen`" in server.log_text()
