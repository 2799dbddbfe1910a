"""How long a step's drafts should be: the length that yields most tokens for the step's cost.

Nothing here is timed, so a request that runs alone is always drafted in the same way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A full CUDA graph needs one length for all its requests, and each length needs its own graphs.
LENGTHS = (0, 1, 3, 7, 15)
LONGEST = LENGTHS[-1]
# The most tokens in a step that verifies drafts: 256 requests at a length of 7.
WIDEST_STEP = 2048
# An MTP layer's token is right nearly this often, so a look-up must be surer to replace it.
BETTER_THAN_MTP = 0.9


class Costs(NamedTuple):
    """The parts of a step's time, in units of one draft token's."""

    step: float  # reading the weights
    request: float  # its own token, and reading its cache
    verifying: float  # the extra work of any step with drafts
    free: float  # draft tokens that fit into the wait for the weights


# DeepSeek-OCR on an H200 has a step of about 420 and a request of 7. Lower ones err on the side of
# short drafts, and suit a large dense model.
GPU = Costs(step=256, request=4, verifying=64, free=16)
CPU = Costs(step=8, request=1, verifying=0, free=0)


def speeds(hit_rates: Sequence[float], costs: Costs) -> NDArray[np.float64]:
    """Tokens for a unit of cost, at each of `LENGTHS`.

    A request's hit rate is how often its next draft token is right, if those before it were.
    """
    lengths, requests = np.array(LENGTHS), len(hit_rates)
    reached = np.vander(np.array(hit_rates), LONGEST + 1, increasing=True)
    tokens = reached.sum(0).cumsum()[lengths]
    drafting = costs.verifying * (lengths > 0) + np.maximum(requests * lengths - costs.free, 0)
    return np.asarray(tokens / (costs.step + costs.request * requests + drafting))


def choose(hit_rates: Sequence[float], costs: Costs, widest: int) -> int:
    """The best length at which the step has at most `widest` tokens."""
    fitting = sum(len(hit_rates) * (length + 1) <= widest for length in LENGTHS)
    return LENGTHS[speeds(hit_rates, costs)[: max(fitting, 1)].argmax()]


def widest_step(config: Any) -> int:
    """Half of a step is left for prompts, and the step must fit a graph if there are any."""
    graph = config.compilation_config.max_cudagraph_capture_size or WIDEST_STEP
    return int(min(WIDEST_STEP, graph, config.scheduler_config.max_num_batched_tokens // 2))
