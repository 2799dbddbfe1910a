"""The `galley_*` series. They share vLLM's registry, and add up over frontend processes.

With several processes, PROMETHEUS_MULTIPROC_DIR must be set before this module is imported.
"""

import functools

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter(
    "galley_requests",
    "Finished HTTP requests; status 499 is a client that left.",
    ["route", "status"],
)
DURATION = Histogram(
    "galley_request_duration_seconds",
    "From a request's first byte to its reply's last, for requests that were served.",
    ["route"],
    buckets=(0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280),
)
IN_FLIGHT = Gauge(
    "galley_requests_in_flight",
    "Admitted requests: being read, rendered, queued or answered.",
    multiprocess_mode="livesum",
)
REFUSALS = Counter("galley_refusals", "Refused requests and dropped connections.", ["cause"])
IGNORED = Counter("galley_ignored_fields", "Requests with a field that had no effect.", ["field"])
STORE_FAILURES = Counter("galley_store_failures", "Transactions that the store failed.", ["cause"])
OCR_PAGES = Counter("galley_ocr_pages", "Pages read by /v1/ocr.", ["outcome"])
OCR_FINDINGS = Counter(
    "galley_ocr_findings", "Pages with each kind of finding.", ["status", "kind"]
)
OCR_LOOPS = Counter("galley_ocr_loops", "Generations that were stopped for repeating themselves.")
DRAFTED_TOKENS = Counter("galley_drafted_tokens", "Draft tokens put to the model.", ["source"])
ACCEPTED_TOKENS = Counter("galley_accepted_tokens", "Draft tokens that the model kept.", ["source"])
BATCH_LINES = Counter("galley_batch_lines", "Lines of batches that were answered.", ["outcome"])
BATCH_LINES_IN_FLIGHT = Gauge(
    "galley_batch_lines_in_flight",
    "Lines of batches that are being answered.",
    multiprocess_mode="livesum",
)


@functools.cache
def of_request(route: str, status: int) -> tuple[Counter, Histogram]:
    return REQUESTS.labels(route, str(status)), DURATION.labels(route)
