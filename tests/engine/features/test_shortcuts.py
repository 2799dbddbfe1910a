"""vLLM's real scheduler must make the same steps with the shortcuts as without them."""

import inspect
import random
from collections import Counter, deque

import pytest
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256_cbor
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    SlidingWindowSpec,
)
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from galley.server.engine.features.shortcuts.feature import Shortcuts

BLOCK, BLOCKS = 16, 26
SIZES = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float16}
FULL, SLIDING = FullAttentionSpec(**SIZES), SlidingWindowSpec(**SIZES, sliding_window=32)
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
SHORTENED = ((KVCacheManager, "allocate_slots"), (Scheduler, "_try_schedule_encoder_inputs"))


def steps(config, specs, lookahead):
    """All that the worker is told, over 30 requests with two images each, in too small a cache."""
    groups = [KVCacheGroupSpec([f"layer{at}"], spec) for at, spec in enumerate(specs)]
    config.cache_config.num_gpu_blocks = BLOCKS
    cache = KVCacheConfig(BLOCKS, [], groups)
    scheduler = AsyncScheduler(config, cache, StructuredOutputManager(config), BLOCK)
    scheduler.use_v2_model_runner, scheduler.num_lookahead_tokens = True, lookahead
    scheduler.max_num_encoder_input_tokens = 40
    scheduler.encoder_cache_manager = EncoderCacheManager(80)
    chance, told, running = random.Random(0), [], deque()
    for number in range(30):
        prompt = [3] * chance.randint(45, 100)
        places = (PlaceholderRange(1, 20), PlaceholderRange(len(prompt) - 20, 20))
        images = [
            MultiModalFeatureSpec(None, "image", f"{number}-{at}", place)
            for at, place in enumerate(places)
        ]
        params = SamplingParams(max_tokens=chance.randint(1, 150))
        hasher = get_request_block_hasher(BLOCK, sha256_cbor)
        scheduler.add_request(
            Request(str(number), prompt, params, None, mm_features=images, block_hasher=hasher)
        )
    while scheduler.has_unfinished_requests():
        step = scheduler.schedule()
        names, drafts = list(step.num_scheduled_tokens), step.scheduled_spec_decode_tokens
        sampled = [
            [5] * chance.randint(1, 1 + len(drafts.get(name, ())))
            * (not scheduler.requests[name].is_prefill_chunk)
            for name in names
        ]  # fmt: skip
        places = {name: at for at, name in enumerate(names)}
        running.append((step, ModelRunnerOutput(names, places, sampled)))
        pool = scheduler.kv_cache_manager.block_pool
        told.append(
            {
                "tokens": step.num_scheduled_tokens,
                "images": step.scheduled_encoder_inputs,
                "preempted": step.preempted_req_ids,
                "blocks": [new.block_ids for new in step.scheduled_new_reqs],
                "more blocks": step.scheduled_cached_reqs.new_block_ids,
                "pool": (pool.get_num_free_blocks(), len(pool.cached_block_hash_to_block)),
            }
        )
        if len(running) > 1:
            scheduler.update_from_output(*running.popleft())
    return told


@pytest.mark.parametrize(
    ("specs", "prefix_cache", "lookahead", "allocates_less"),
    [
        ([FULL], False, 0, True),
        ([FULL], False, 3, True),
        ([FULL], True, 0, False),
        ([SLIDING], False, 0, False),
        ([FULL, SLIDING], False, 0, False),
    ],
)
def test_the_steps_are_vllms(model, monkeypatch, specs, prefix_cache, lookahead, allocates_less):
    init_none_hash(sha256_cbor)
    config = EngineArgs(
        str(model),
        enforce_eager=True,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        max_model_len=200,
        enable_prefix_caching=prefix_cache,
        speculative_config=dict(DRAFTS),
    ).create_engine_config()
    calls = Counter()

    def count(owner, name):
        stock = inspect.unwrap(getattr(owner, name))
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or stock(*a, **k))

    for each in SHORTENED:
        count(*each)
    expected = steps(config, specs, lookahead)
    assert any(step["preempted"] for step in expected)
    assert sum(len(images) for step in expected for images in step["images"].values()) >= 60
    before = calls.copy()
    calls.clear()

    Shortcuts().install({})
    assert steps(config, specs, lookahead) == expected
    allocating, encoding = (calls[name] / before[name] for _, name in SHORTENED)
    assert allocating < 0.8 if allocates_less else allocating == 1
    assert encoding < 0.8
