"""Each kind of cache, between servers that are as unlike as it allows, in both directions."""

import pytest
from servers import (
    Chat,
    Server,
    assert_same,
    ferry,
    grows,
    hand_over,
    loads,
    new_prompt,
    running,
    sample_eight,
)

LEASE = {"kv_lease_duration": 600}
BOTH = ferry("kv_both", **LEASE)
TWO_WAY = LEASE | {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 8}
TP2 = ("--tensor-parallel-size", 2)

LAYER_BYTES = 2 * 2 * 32 * 4  # For a token: heads, K and V, head size, float32.


class TestSlidingWindow:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls):
        one = Server("window", BOTH, env={"VLLM_KV_CACHE_LAYOUT": "LBHNC"})
        two = Server("window", BOTH, *TP2, block_size=32, env={"VLLM_KV_CACHE_LAYOUT": "BLNHC"})
        with running(one, two):
            yield one, two

    @staticmethod
    def size(tokens):
        return 2 * (tokens + min(tokens, 31)) * LAYER_BYTES

    # After 63 tokens, the window has just left a block that the last token still attends to.
    @pytest.mark.parametrize("length", [10, 63, 70, 97])
    @pytest.mark.parametrize("direction", [1, -1], ids=["tp1_to_tp2", "tp2_to_tp1"])
    def test_between_unlike_ranks_layouts_and_blocks(self, servers, direction, length):
        hand_over(*servers[::direction], new_prompt(length), length - 1, self.size(length - 1))

    def test_a_shorter_prompt_does_not_hit_the_unloaded_part_of_a_window(self, servers):
        decode, prefill = servers
        prompt = new_prompt(75)
        hand_over(prefill, decode, prompt, 74, self.size(74))
        assert_same(decode.complete(prompt[:65]), decode.alone(prompt[:65]))


class TestMamba:
    STATE_BYTES = 2 * ((256 + 2 * 32) * 3 + 8 * 32 * 16) * 4  # Layers of conv and state, float32.

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls):
        flags = ["--no-enable-prefix-caching"]
        two_way = ferry("kv_both", **TWO_WAY)
        one = Server("mamba", two_way, *flags, env={"VLLM_SSM_CONV_STATE_LAYOUT": "SD"})
        over_tcp = ferry("kv_both", transports=["tcp"], **TWO_WAY)
        two = Server("mamba", over_tcp, *flags, *TP2, env={"VLLM_SSM_CONV_STATE_LAYOUT": "DS"})
        with running(one, two):
            yield one, two

    def size(self, tokens):
        return self.STATE_BYTES + 2 * tokens * LAYER_BYTES

    @pytest.mark.parametrize("length", [2, 150])
    @pytest.mark.parametrize("direction", [1, -1], ids=["tp1_to_tp2", "tp2_to_tp1"])
    def test_between_unlike_ranks_and_conv_layouts(self, servers, direction, length):
        size = self.size(length - 1)
        prefill, decode = servers[::direction]
        with grows(lambda: decode.metric("kvferry_pulled_bytes_total", transport="tcp"), size):
            hand_over(prefill, decode, new_prompt(length), length - 1, size)

    def test_eight_samples_without_prefix_caching(self, servers):
        sample_eight(*servers, new_prompt(40), 39, self.size(39))

    def test_a_prompt_that_has_grown_continues_from_the_state(self, servers):
        prefill, decode = servers
        prompt = new_prompt(30)
        params = prefill.prefill(prompt[:20])
        with loads(decode, 19, self.size(19)):
            answer = decode.complete(prompt, kv_transfer_params=params)
        assert_same(answer, decode.alone(prompt))
        decode.expect_no_next_turn(answer)

    def test_the_next_turn_continues_from_decodes_state(self, servers):
        chat, prompt = Chat(*servers, withheld=1), new_prompt(30)
        prompt += chat.turn(prompt, 5, loaded_back=0) + new_prompt(9)
        chat.turn(prompt, 3, loaded_back=34)
        chat.turn(prompt[:40] + new_prompt(20), 3, loaded_back=0)
        chat.end()


class TestLatentAttentionUnderBothComposers:
    TOKEN_BYTES = 2 * (512 + 64) * 4

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls):
        stack = [{"kind": "offload", "size": "16MiB"}, {"kind": "transfer"}]
        ours = Server("mla", ferry("kv_both", connectors=stack, **TWO_WAY))
        offloading = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "cpu_bytes_to_use": 16 << 20,
                "spec_name": "HostOffloadingSpec",
                "spec_module_path": "vllm_cpu_offloading",
            },
        }
        multi = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [offloading, ferry("kv_both", **TWO_WAY)]},
        }
        with running(ours, Server("mla", multi)) as servers:
            yield servers

    @pytest.mark.parametrize("direction", [1, -1], ids=["into_vllms", "into_kvferrys"])
    def test_38_tokens_are_transferred(self, servers, direction):
        hand_over(*servers[::direction], new_prompt(38), 38, 38 * self.TOKEN_BYTES)

    def test_kvferrys_stack_loads_the_stored_prefix_and_pulls_the_rest(self, servers):
        decode, prefill = servers
        prompt = new_prompt(70)
        with grows(lambda: decode.metric("kvferry_connector_saved_blocks_total"), 2):
            decode.complete(prompt[:40])
        decode.forget_local_prefixes()
        hand_over(prefill, decode, prompt, 70, (70 - 32) * self.TOKEN_BYTES)

    def test_the_hold_ends_when_vllms_composer_chooses_its_other_child(self, servers):
        prefill, decode = servers
        prompt = new_prompt(70)
        decode.complete(prompt[:40])
        decode.forget_local_prefixes()
        hand_over(prefill, decode, prompt, 32, 0)

    def test_the_next_turn_loads_what_its_history_shares_with_decode(self, servers):
        chat, prompt = Chat(*servers), new_prompt(20)
        prompt += chat.turn(prompt, 20, loaded_back=0) + new_prompt(5)
        # Prefill's offload store has the whole blocks of the last turn's prompt.
        answer = chat.turn(prompt, 40, loaded_back=39 - 16)
        chat.turn(prompt + answer[:25] + new_prompt(30), 3, loaded_back=64 - 32)
        chat.end()
