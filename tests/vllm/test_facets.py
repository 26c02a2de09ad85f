"""Facets of real `VllmConfig`s: equal for equal models, and unequal for whatever changes KV."""

import json
import logging
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants as hub
from safetensors.torch import load_file, save_file
from servers import MODELS
from vllm.config import KVTransferConfig, LoadConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

import kvferry
from kvferry.vllm import facets
from kvferry.vllm.settings import Settings

LLAMA = MODELS / "llama"
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
V_PROJ = "model.layers.1.self_attn.v_proj.weight"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


def configure(model=LLAMA, role="kv_producer", options=None, **flags):
    transfer = KVTransferConfig(
        kv_connector="KvFerryConnector", kv_role=role, kv_connector_extra_config=options or {}
    )
    flags = {"dtype": "float32", "max_model_len": 160, "skip_tokenizer_init": True} | flags
    arguments = EngineArgs(str(model), enforce_eager=True, kv_transfer_config=transfer, **flags)
    return arguments.create_engine_config(), Settings(transfer)


def fingerprint(*args, **flags):
    config, settings = configure(*args, **flags)
    return facets.of_config(config, settings) | {"weights": facets.of_weights(config, settings)}


def differing(ours, theirs):
    return {name for name, _ in ours.items() ^ theirs.items()}


def copy(folder, change=None, **config):
    """The Llama, with a low-rank update merged into the tensor named `change`."""
    shutil.copytree(LLAMA, folder)
    edit_json(folder / "config.json", **config)
    if change:
        tensors = load_file(folder / "model.safetensors")
        rows, columns = tensors[change].shape
        tensors[change] += torch.ones(rows, 1) @ torch.full((1, columns), 1e-3)
        save_file(tensors, folder / "model.safetensors")
    return folder


def edit_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture(scope="module")
def llama():
    return fingerprint()


@pytest.fixture
def warnings():
    found, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    logging.getLogger("kvferry").addHandler(handler)
    yield found
    logging.getLogger("kvferry").removeHandler(handler)


@pytest.mark.parametrize(
    "flags",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"data_parallel_size": 2},
        {"role": "kv_consumer", "block_size": 32, "enable_prefix_caching": False},
        {"max_model_len": 2048, "served_model_name": "other", "seed": 5},
        {"speculative_config": NGRAM},
        {"enable_lora": True, "max_lora_rank": 8},
        {"load_format": "safetensors"},
        {"hf_overrides": {"rope_parameters": ROPE | {"rope_theta": 10000}}},
    ],
    ids=lambda flags: ",".join(flags),
)
def test_how_a_model_is_served_changes_no_facet(llama, flags):
    assert fingerprint(**flags) == llama


@pytest.mark.parametrize("model", ["mamba", "mla", "window"])
def test_each_kind_of_model_is_the_same_in_any_split_role_and_folder(model, tmp_path):
    elsewhere = shutil.copytree(MODELS / model, tmp_path / "renamed")
    flags = {"tensor_parallel_size": 2, "role": "kv_consumer", "max_model_len": 320}
    assert fingerprint(elsewhere, **flags) == fingerprint(MODELS / model)


@pytest.mark.parametrize(
    ("model", "flags", "names"),
    [
        (
            "llama",
            {"hf_overrides": {"rope_parameters": ROPE | {"rope_theta": 5e5}}},
            {"config.rope_parameters.rope_theta"},
        ),
        ("llama", {"hf_overrides": {"rms_norm_eps": 0.1}}, {"config.rms_norm_eps"}),
        ("llama", {"dtype": "bfloat16"}, {"dtype", "cache.dtype"}),
        ("llama", {"options": {"model_name": "ours"}}, {"model_name"}),
        ("llama", {"options": {"hash_all_weights": True}}, {"weights"}),
        ("llama", {"load_format": "dummy"}, {"weights"}),
        (
            "llama",
            {"enable_lora": True, "lora_target_modules": ["o_proj"]},
            {"lora.target_modules"},
        ),
        ("mamba", {"mamba_ssm_cache_dtype": "float16"}, {"cache.mamba_ssm_dtype"}),
    ],
)
def test_what_changes_kv_changes_its_own_facet(model, flags, names):
    assert differing(fingerprint(MODELS / model, **flags), fingerprint(MODELS / model)) == names


def test_a_window_that_is_switched_off_shows():
    off, on = (
        fingerprint(MODELS / "window", max_model_len=32, disable_sliding_window=disabled)
        for disabled in (True, False)
    )
    assert differing(off, on) == {"disable_sliding_window", "config.sliding_window"}


def test_spellings_of_one_cache_type_are_equal():
    def cache(dtype):
        config, settings = configure(dtype="bfloat16")
        config.cache_config.cache_dtype = dtype
        return facets.of_config(config, settings)

    assert cache("auto") == cache("bfloat16") != cache("fp8") == cache("fp8_e4m3")


def test_long_rope_switches_where_the_length_passes_the_trained_one():
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "factor": 8.0}
    rope = ROPE | factors | {"rope_type": "longrope", "original_max_position_embeddings": 256}
    short, trained, long = (
        fingerprint(hf_overrides={"rope_parameters": dict(rope)}, max_model_len=length)
        for length in (128, 256, 257)
    )
    assert short == trained
    assert differing(trained, long) == {"long_rope"}


def test_a_model_saved_again_in_shards_under_another_name_is_the_same(llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA)
    model.save_pretrained(tmp_path, max_shard_size="300kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    edit_json(tmp_path / "config.json", transformers_version="4.0.0", use_cache=False)
    # The index does not list it, so vLLM does not load it.
    save_file({"stale": torch.ones(1)}, tmp_path / "stale.safetensors")
    assert fingerprint(tmp_path) == llama
    assert kvferry.checkpoint_digest(tmp_path) == llama["weights"]


@pytest.mark.parametrize("tensor", [V_PROJ, "model.embed_tokens.weight"])
def test_two_folders_named_model_differ_by_one_merged_projection(tmp_path, tensor):
    base, merged = copy(tmp_path / "a/model"), copy(tmp_path / "b/model", change=tensor)
    assert differing(fingerprint(base), fingerprint(merged)) == {"weights"}


def test_each_revision_on_the_hub_is_known_by_its_own_files(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    repository, first, second = tmp_path / "models--org--tiny", "a" * 40, "b" * 40
    copy(repository / "snapshots" / first)
    tuned = copy(repository / "snapshots" / second, change=V_PROJ)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(second)
    assert fingerprint("org/tiny", revision=first) == llama
    assert differing(fingerprint("org/tiny"), llama) == {"weights"}

    # Offline, vLLM has put the snapshot's path in the config. Online, it keeps the id.
    config, settings = configure("org/tiny", revision=first)
    config.model_config.model = "org/tiny"
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)
    assert facets.of_weights(config, settings) == llama["weights"]
    assert facets.of_weights(config, settings, "org/tiny") == kvferry.checkpoint_digest(tuned)


def test_a_reload_is_known_by_the_files_as_they_are_then(llama, tmp_path):
    config, settings = configure(copy(tmp_path / "live"))
    tuned = copy(tmp_path / "tuned", change=V_PROJ)
    assert facets.of_weights(config, settings) == llama["weights"]
    reloaded = facets.of_weights(config, settings, str(tuned))
    shutil.copy(tuned / "model.safetensors", tmp_path / "live")
    assert facets.of_weights(config, settings) == reloaded != llama["weights"]


def test_pickled_weights_are_sampled_and_a_trainers_state_is_not(tmp_path):
    def pickled(folder):
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        return folder

    base, tuned = pickled(copy(tmp_path / "a")), pickled(copy(tmp_path / "b", change=V_PROJ))
    trained = shutil.copytree(base, tmp_path / "c")
    (trained / "training_args.bin").write_bytes(b"arguments")
    assert fingerprint(base) == fingerprint(trained) != fingerprint(tuned)


def test_weights_that_cannot_be_read_are_known_by_name_with_one_warning(tmp_path, warnings):
    (copy(tmp_path / "model") / "model.safetensors").unlink()
    config, settings = configure(tmp_path / "model", revision="v2")
    for _ in range(2):
        assert facets.of_weights(config, settings) == f"unread: {tmp_path}/model@v2"
    assert len(warnings) == 1
    assert "known by that name alone" in warnings[0]
    for absent in ("org/absent", "/absent/model"):
        assert facets.of_weights(config, settings, absent) == f"unread: {absent}"

    config, settings = configure()
    config.load_config = LoadConfig(load_format="runai_streamer")
    config.model_config.model_weights = "s3://bucket/model"
    assert facets.of_weights(config, settings) == "unread: s3://bucket/model"
    dummy = fingerprint(load_format="dummy", options={"model_name": "ours"})
    assert dummy["weights"] == "unread: ours (dummy)"


def test_a_checkpoint_saved_by_rank_is_known_by_every_ranks_file(tmp_path, warnings):
    def saved_by_rank(folder, last):
        (copy(folder) / "model.safetensors").unlink()
        for rank, value in enumerate([1.0, last]):
            tensors = {V_PROJ: torch.full((4,), value)}
            save_file(tensors, folder / f"model-rank-{rank}-part-0.safetensors")
        return fingerprint(folder, load_format="sharded_state", tensor_parallel_size=2)["weights"]

    first = saved_by_rank(tmp_path / "a", 2.0)
    assert first == saved_by_rank(tmp_path / "b", 2.0) != saved_by_rank(tmp_path / "c", 3.0)
    assert "saved by rank" in first
    assert "saved by rank" in warnings[0]


def test_a_drafter_adds_facets_of_its_own_and_changes_none(llama, tmp_path):
    def drafted(drafter, tokens=2, **flags):
        method = {"method": "draft_model", "model": str(drafter), "num_speculative_tokens": tokens}
        return fingerprint(speculative_config=method, **flags)

    ours = drafted(copy(tmp_path / "a"))
    assert {name: ours[name] for name in ours if not name.startswith("draft.")} == llama
    assert drafted(copy(tmp_path / "b"), tokens=4, max_model_len=320) == ours
    assert differing(drafted(copy(tmp_path / "c", change=V_PROJ)), ours) == {"draft.weights"}
    other = drafted(copy(tmp_path / "d", rms_norm_eps=0.1))
    assert differing(other, ours) == {"draft.config.rms_norm_eps"}


def test_media_settings_count_and_serving_only_the_language_model_does_not(tmp_path):
    def llava(name, mean=0.5, **flags):
        text = transformers.AutoConfig.from_pretrained(LLAMA)
        transformers.LlavaConfig(
            text_config=text, architectures=["LlavaForConditionalGeneration"], image_token_index=5
        ).save_pretrained(tmp_path / name)
        (tmp_path / name / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean}))
        shutil.copy(LLAMA / "tokenizer.json", tmp_path / name)
        return facets.of_config(*configure(tmp_path / name, **flags))

    prefill = llava("a")
    assert prefill["config.text_config.rope_parameters.rope_theta"] == "10000"
    assert llava("b", language_model_only=True, role="kv_consumer") == prefill
    assert differing(llava("c", mean=0.4), prefill) == {"media.processor"}
    resized = llava("d", mm_processor_kwargs={"size": 64})
    assert differing(resized, prefill) == {"media.processor_kwargs"}


def test_a_config_that_lists_every_layer_fits_a_fingerprint():
    def listing(bits):
        layers = {f"layer{index}": {"bits": 4} for index in range(2000)}
        return fingerprint(hf_overrides={"layers": layers | {"last": {"bits": bits}}})

    assert len(listing(4)) < 100
    assert differing(listing(4), listing(8)) == {"config.layers"}


def test_a_model_that_rewrites_its_config_is_the_same_in_the_process_that_built_it():
    """Another process, too, as after a restart."""
    config, settings = configure(MODELS / "mla", hf_overrides=YARN)
    script = f"import test_facets; test_facets.build({pickle.dumps(config)!r})"
    built = subprocess.run(
        [sys.executable, "-"],
        input=script,
        cwd=Path(__file__).parent,
        text=True,
        stdout=subprocess.PIPE,
    )
    assert built.returncode == 0
    remembered, rewritten = json.loads(built.stdout.splitlines()[-1])
    assert remembered == facets.of_config(config, settings) != rewritten


YARN = {
    "rope_parameters": ROPE
    | {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
}


def build(pickled):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model

    config = pickle.loads(pickled)
    settings = Settings(config.kv_transfer_config)
    facets.remember(config)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, "tcp://127.0.0.1:0", 0, "gloo")
        initialize_model_parallel()
        initialize_model(config)
    print(json.dumps([facets.of_config(config, settings), facets._configured(config)]))


def adapter(folder, last=1.0, **options):
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = torch.ones(8, 8192)
    weights[0, 1000] = last  # No sample has it.
    save_file({"v_proj.lora_A.weight": weights}, folder / "adapter_model.safetensors")
    return identity(folder)


def identity(path):
    settings = Settings(KVTransferConfig(kv_connector="KvFerryConnector", kv_role="kv_both"))
    return facets.of_adapter(LoRARequest("tuned", 1, str(path)), settings)


def test_an_adapter_is_known_by_all_its_weights_and_its_scale(tmp_path, monkeypatch):
    ours = adapter(tmp_path / "a")
    saved_again = {"target_modules": ["v_proj", "q_proj"], "base_model_name_or_path": "/elsewhere"}
    assert adapter(tmp_path / "b", **saved_again) == ours
    monkeypatch.setenv("HOME", str(tmp_path))
    assert identity("~/a") == ours
    others = [
        adapter(tmp_path / "c", last=2.0),
        adapter(tmp_path / "d", lora_alpha=32),
        adapter(tmp_path / "e", use_rslora=True),
        adapter(tmp_path / "f", alpha_pattern={"v_proj": 4}),
    ]
    assert len({ours, *others}) == 5


def test_an_adapter_that_is_absent_is_known_by_name_and_a_broken_one_is_refused(tmp_path):
    assert identity(tmp_path / "absent") == f"unread: tuned at {tmp_path}/absent"
    adapter(tmp_path / "a")
    (tmp_path / "a/adapter_config.json").write_text("{")
    with pytest.raises(kvferry.ConfigError, match=r"adapter_config\.json"):
        identity(tmp_path / "a")
