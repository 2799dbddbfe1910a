"""How long a step's drafts should be: the length that yields most tokens for the step's cost.

Nothing here is timed, so a request that runs alone is always drafted in the same way.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from galley.server.engine.features.drafts.costs import Costs

# A full CUDA graph needs one length for all its requests, and each length needs its own graphs.
LENGTHS = (0, 1, 3, 7, 15)
LONGEST = LENGTHS[-1]
# The most tokens in a step that verifies drafts. Their logits take gigabytes.
WIDEST_STEP = 4096
# An MTP layer's token is right nearly this often, so a look-up must be surer to replace it.
BETTER_THAN_MTP = 0.9


def speeds(hit_rates: NDArray[np.float64], costs: Costs) -> list[float]:
    """Tokens for a unit of cost, at each of `LENGTHS`.

    A request's hit rate is how often its next draft token is right, if those before it were.
    """
    requests = len(hit_rates)
    tokens = np.vander(hit_rates, LONGEST + 1, increasing=True).sum(0).cumsum().tolist()
    plain = costs.step + costs.request * requests
    verifying = plain + costs.verifying_step + costs.verifying_request * requests
    return [
        tokens[k]
        / (verifying + costs.token * max(requests * k - costs.free_tokens, 0) if k else plain)
        for k in LENGTHS
    ]


def choose(hit_rates: NDArray[np.float64], costs: Costs, widest: int) -> int:
    """The best length at which the step has at most `widest` tokens."""
    fitting = sum(len(hit_rates) * (length + 1) <= widest for length in LENGTHS)
    found = speeds(hit_rates, costs)[: max(fitting, 1)]
    return LENGTHS[found.index(max(found))]


def widest_step(config: Any) -> int:
    """Half of a step is left for prompts, and the step must fit a graph if there are any."""
    graph = config.compilation_config.max_cudagraph_capture_size or WIDEST_STEP
    return int(min(WIDEST_STEP, graph, config.scheduler_config.max_num_batched_tokens // 2))
