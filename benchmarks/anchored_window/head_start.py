"""A scheduler that lets a request begin in the middle of its output, on either server.

Generating 30,000 tokens takes minutes. A request with a head start has the same lengths, positions
and blocks as one that did; only the values in its cache are left over from earlier requests.
"""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from benchmarks.anchored_window.load import head_start


class Scheduler(AsyncScheduler):
    def add_request(self, request):
        if tokens := head_start(request.prompt_token_ids):
            request.append_output_token_ids([request.prompt_token_ids[-1]] * tokens)
            request.num_computed_tokens = request.num_tokens - 1
        super().add_request(request)
