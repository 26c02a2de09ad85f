"""Every class of cache that vLLM has, under its scheduler and the mock model: see `instances`."""

import importlib
import random
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import kinds
import pytest
import vllm
from clients import PUSH, Chat, Router
from instances import drain, flush, layer_config, make_config, run
from servers import PORTS, eventually, new_prompt, store
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.request import RequestStatus

from kvferry import ConfigError
from kvferry._logs import logger
from kvferry.vllm.groups import translate_group

PAGE = Path(__file__).parents[2] / "docs" / "vllm-caches.md"
BASES = {"KVCacheSpec", "SingleTypeKVCacheManager"}
LOADED = "kvferry_connector_loaded_tokens_total"
STACK = {"connectors": [store(), {"kind": "transfer"}]}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 2}
# As in the models with rings, whose pages of several sizes share a block.
PACKED = {"layout": "BLHNC"}

MODELS = {
    "deepseek": ("mla", "deepseek_ring", "replayed"),
    "deepseek_v4": ("mla", "replayed", "rebuilt"),
    "glm": ("mamba", "mla", "glm_ring"),
    "hy": ("mla", "hy_ring"),
    "qwen": ("full", "qwen_pools", "qwen_ring"),
    "step5": ("full", "window", "step5_ring"),
    "kimi": ("mamba", "mla", "kimi_indexer"),
    "chunked": ("chunked", "full"),
    "sinks": ("sinks",),
    "dflash": ("full", "dflash"),
    "hidden": ("full", "hidden"),
    "rswa": ("rswa",),
}
OFFLOADING = [name for name in MODELS if name != "rswa"]


def splits(model):
    """Two unequal ones. Step5's ring has the same capacity only where a rank has one head."""
    return [PACKED | {"tp": tp} for tp in ((2, 4) if model == "step5" else (1, 2))]


def replayed(model):
    return kinds.WINDOW if "replayed" in MODELS[model] else 0


def subclasses(root, bases):
    """Their modules by their names. It reads the source, since few of the modules get imported."""
    definitions = []
    for path in root.rglob("*.py"):
        source = path.read_text()
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for name, parents in re.findall(r"class (\w+)(?:\[.*\])?\(([^)]*)\)", source):
            definitions.append((name, set(re.findall(r"\w+(?![\w.])", parents)), module, source))
    found, new = {}, set(bases)
    while new:
        renamed = re.compile(rf"(?:{'|'.join(new)}) as (\w+)")
        sources = {module: source for *_, module, source in definitions}
        aliases = {
            module: set(renamed.findall(source)) if any(f"{it} as " in source for it in new) else ()
            for module, source in sources.items()
        }
        children = {
            name: module
            for name, parents, module, _ in definitions
            if parents & {*new, *aliases[module]} and name not in found
        }
        found, new = found | children, set(children)
    return found


@pytest.fixture(scope="module")
def classes():
    return subclasses(Path(vllm.__file__).parent, BASES)


def listed_under(heading):
    """The classes in the first column of that section's table."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_a_subclass_is_found_in_any_module_and_under_any_name(tmp_path):
    (tmp_path / "one.py").write_text("class Child(\n    Mixin, base.Base\n):\n    pass\n")
    (tmp_path / "two.py").write_text("from one import Child as C\nclass Grandchild(C): ...\n")
    (tmp_path / "three.py").write_text("class Stranger(C, BaseLike, Base.Params): ...\n")
    assert set(subclasses(tmp_path, {"Base"})) == {"Child", "Grandchild"}


def test_each_of_vllms_classes_is_listed_as_carried_or_as_refused(classes):
    carried, refused = listed_under("Carried"), listed_under("Refused")
    assert carried | refused == set(classes)
    assert not carried & refused


def test_the_classes_listed_as_carried_are_those_of_the_models_here():
    config, used = make_config("kv_both", {}), set()
    for kind in {kind for layers in MODELS.values() for kind in layers}:
        layer = kinds.layer_config(config, kind, kind) or layer_config(kind, 1, 16)
        used |= {type(layer.spec).__name__, layer.manager_cls.__name__}
    assert used == listed_under("Carried")


def test_the_classes_listed_as_refused_are_refused_by_name(classes):
    config = make_config("kv_both", {})
    for name in listed_under("Refused"):
        refused = getattr(importlib.import_module(classes[name]), name)
        is_spec = issubclass(refused, KVCacheSpec)
        group = SimpleNamespace(
            distinct_specs=[object.__new__(refused)] if is_spec else [],
            manager_cls=FullAttentionManager if is_spec else refused,
            block_size=16,
            dcp_sharded=False,
        )
        with pytest.raises(ConfigError, match=f" {name} is not supported"):
            translate_group(config, group)


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_is_pulled_and_streamed_between_unequal_splits(start, model):
    flags = {"options": PUSH, "max_num_batched_tokens": 32}
    one, other = (start("kv_both", MODELS[model], **flags | split) for split in splits(model))
    stem = new_prompt(67)
    # Each place in a pool, a block's end and a chunk's. The last ones hit decode's own cache.
    for prompt in [*map(new_prompt, (2, 64, 65, 66)), stem, stem + new_prompt(9)]:
        assert other.decode(prompt, one.prefill(prompt)) == 1
    router = Router(other, one)
    assert router.computed_by_decode(router.begin_stream(new_prompt(103))[1]) == 1


@pytest.mark.parametrize("model", OFFLOADING)
def test_a_prefix_comes_from_host_memory_a_disk_and_a_peer(start, model, tmp_path):
    def sharing(port, tiers, split):
        options = {"listen": f"127.0.0.1:{port}", "connectors": [tiers]}
        return start("kv_both", MODELS[model], options=options, max_num_batched_tokens=32, **split)

    port, (first, second), prompt = next(PORTS), splits(model), new_prompt(83)
    owner = sharing(port, store(tmp_path), first)
    assert owner.decode(prompt) == 83
    flush(owner)
    assert owner.scheduler.reset_prefix_cache()
    asker = sharing(next(PORTS), store(peers=[port]), second)
    run([asker], lambda: asker.stat("kvferry_connector_usable_peers"))
    readers = {"host": owner, "p2p": asker, "disk": sharing(next(PORTS), store(tmp_path), second)}
    for source, reader in readers.items():
        assert reader.decode(prompt) == 3 + replayed(model)
        assert +reader.sources == {source: 80}


@pytest.mark.parametrize("model", ["deepseek", "glm", "chunked"])
def test_a_store_and_tickets_under_preemption_and_aborts_at_random(start, model):
    flags = PACKED | {"overlap": True, "max_num_batched_tokens": 48}
    prefill = start("kv_producer", MODELS[model], **flags)
    decode = start("kv_consumer", MODELS[model], options=STACK, blocks=30, **flags)
    generator, stem, requests = random.Random(1), new_prompt(100), []
    for _ in range(24):
        prompt = stem[: generator.randrange(100)] + new_prompt(generator.randrange(2, 30))
        params = prefill.prefill(prompt) if generator.random() < 0.6 else None
        requests.append(decode.add(prompt, params, max_tokens=generator.randrange(1, 24)))
        for _ in range(generator.randrange(8)):
            decode.step()
        if generator.random() < 0.3:
            decode.abort(generator.choice(requests[-3:]))
        if generator.random() < 0.5:
            decode.scheduler.kv_cache_manager.evict_blocks(set(range(30)))
        run([prefill, decode], lambda: prefill.scheduler.kv_cache_manager.usage < 0.6)
    drain(prefill, decode)
    ends = {RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED}
    assert {request.status for request in requests} == ends
    assert decode.stat(LOADED, "connector=offload") > 0
    assert decode.stat(LOADED, "connector=transfer") > 0


def test_a_ticket_after_a_stored_prefix_brings_the_window_so_nothing_is_replayed(start):
    prefill = start("kv_producer", MODELS["deepseek"], **PACKED)
    decode = start("kv_consumer", MODELS["deepseek"], options=STACK, **PACKED)
    prompt = new_prompt(71)
    decode.decode(prompt[:66])
    drain(decode)
    assert decode.scheduler.reset_prefix_cache()
    assert decode.decode(prompt, prefill.prefill(prompt)) == 1
    assert +decode.sources == {"host": 64, "p2p": 6}


def test_a_stored_prefix_that_would_be_replayed_whole_is_not_loaded(start):
    instance = start("kv_both", MODELS["deepseek"], options=STACK, **PACKED)
    prompt = new_prompt(kinds.WINDOW + 3)
    for _ in range(2):
        assert instance.decode(prompt) == len(prompt)
        drain(instance)
        assert instance.scheduler.reset_prefix_cache()
    assert instance.stat("kvferry_connector_stored_bytes") > 0
    assert instance.stat(LOADED) == 0


def test_chunked_attention_hits_at_every_block_of_a_prompt_computed_in_one_step(start):
    instance = start("kv_both", MODELS["chunked"], options=STACK)
    prompt = new_prompt(113)
    instance.decode(prompt)
    drain(instance)
    # Seven blocks of full attention, and of the chunks only those that end within one.
    assert instance.stat("kvferry_connector_stored_bytes") == (7 + 4) * 1024
    for shared in range(16, 113, 16):
        drain(instance)
        assert instance.scheduler.reset_prefix_cache()
        assert instance.decode(prompt[:shared] + new_prompt(2)) == 2


@pytest.mark.parametrize(
    ("model", "flags", "capacities"),
    [
        ("deepseek", {"speculative_config": DRAFTS}, (16, 8)),
        ("step5", {"tp": 2}, (8, 16)),  # Both sides' blocks have 16 tokens.
    ],
)
def test_a_ring_of_another_capacity_is_refused_by_name(start, caplog, model, flags, capacities):
    prefill = start("kv_producer", MODELS[model], **PACKED)
    decode = start("kv_consumer", MODELS[model], **PACKED | flags)
    prompt = new_prompt(43)
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        assert decode.decode(prompt, prefill.prefill(prompt)) == 43
        refusal = re.compile('capacity {}" here, but ".*capacity {}"'.format(*capacities))
        eventually(lambda: bool(refusal.search(caplog.text)), True)
    drain(prefill, decode)
    assert decode.stat("kvferry_connector_unusable_tickets_total", "reason=incompatible") == 1


@pytest.mark.parametrize(
    ("model", "ours", "theirs"),
    [
        ("deepseek", {"speculative_config": DRAFTS}, {"speculative_config": DRAFTS, "tp": 2}),
        ("hy", {}, {"tp": 2, "dcp": 2}),
        # Kimi-K3's blocks shrink as its ranks grow, and each has several of the indexer's pages.
        ("kimi", {"block_size": 256}, {"block_size": 128, "tp": 2}),
        ("kimi", {"block_size": 128}, {"block_size": 128, "tp": 2, "dcp": 2}),
    ],
    ids=["drafts", "slices", "blocks", "pages_and_slices"],
)
def test_a_prompt_crosses_both_ways_with(start, model, ours, theirs):
    flags = PACKED | {"max_model_len": 400}
    one, other = (start("kv_both", MODELS[model], **flags | it) for it in (ours, theirs))
    for prefill, decode in [(one, other), (other, one)]:
        prompt = new_prompt(343)
        assert decode.decode(prompt, prefill.prefill(prompt)) == 1


def test_stores_share_whatever_their_rings_capacities(start, tmp_path):
    options, prompt = {"connectors": [store(tmp_path)]}, new_prompt(83)
    writer = start("kv_both", MODELS["step5"], options=options, **PACKED)
    writer.decode(prompt)
    flush(writer)
    assert start("kv_both", MODELS["step5"], options=options, tp=2, **PACKED).decode(prompt) == 3


@pytest.mark.parametrize("model", ["deepseek", "qwen"])
def test_a_ring_comes_back_from_decode(start, model):
    options = {"bidirectional_kv_xfer": True}
    chat = Chat(*(start("kv_both", MODELS[model], options=options, **it) for it in splits(model)))
    history, reply = chat.begin(new_prompt(50), 29)
    assert chat.loaded_back(history + new_prompt(10), reply) == 78


def test_an_answer_under_rswa_is_neither_kept_nor_stored(start):
    options = {"bidirectional_kv_xfer": True}
    chat = Chat(*(start("kv_both", MODELS["rswa"], options=options) for _ in range(2)))
    assert not chat.begin(new_prompt(50), 70)[1]
    drain(chat.decode)
    assert chat.decode.stat("kvferry_connector_refused_offers_total") == 1
    with pytest.raises(ConfigError, match="R-SWA cannot offload"):
        start("kv_both", MODELS["rswa"], options=STACK)
