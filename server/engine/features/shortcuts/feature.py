"""An OCR model is so small that the host's time for each request, at each step, bounds it."""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import wrap


class Shortcuts(Feature):
    def configure(self, launch: Launch) -> None:
        if launch.recipe.ocr is not None and launch.settings.kernels:
            launch.enable(self.name)

    def install(self, options: Options) -> None:
        wrap(KVCacheManager, "allocate_slots", _allocate_slots)
        wrap(Scheduler, "_try_schedule_encoder_inputs", _schedule_encoder_inputs)


def _allocate_slots(
    stock: Any, cache: Any, request: Any, tokens: int, *, num_lookahead_tokens: int = 0, **more: Any
) -> Any:
    """Most steps fit in the blocks that the request has. Only a waiting one comes with `more`."""
    groups = cache.coordinator.single_type_managers
    # A prefix cache enters full blocks here, and other kinds of attention free old ones.
    if not (more or cache.enable_caching) and len(groups) == 1:
        (group,) = groups
        room = len(group.req_to_blocks.get(request.request_id, ())) * group.block_size
        fits = request.num_computed_tokens + tokens + num_lookahead_tokens <= room
        if fits and type(group) is FullAttentionManager:
            return cache.empty_kv_cache_blocks
    return stock(cache, request, tokens, num_lookahead_tokens=num_lookahead_tokens, **more)


def _schedule_encoder_inputs(
    stock: Any, scheduler: Any, request: Any, computed: int, tokens: int, budget: int, **more: Any
) -> Any:
    """Images lie in the prompt."""
    if computed >= request.num_prompt_tokens:
        return [], tokens, budget, [], []
    return stock(scheduler, request, computed, tokens, budget, **more)
