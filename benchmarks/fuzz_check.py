"""A check that runs inside schemathesis, and takes generated requests as far as the engine.

Nearly all of them name an unknown model or have one field that is refused at the door.
"""

import json
import re
from typing import Any

import requests
import schemathesis

REQUIRED = {
    "messages": [{"role": "user", "content": "Hi"}],
    "prompt": "Hi",
    "input": "Hi",
    "tokens": [5],
    "max_tokens": 4,
}
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
session = requests.Session()
session.trust_env = False


@schemathesis.check
def no_failure_further_in(context: Any, response: Any, case: Any) -> None:
    """Send the body again and again, each time without the field that was refused."""
    if case.method.upper() != "POST" or not isinstance(case.body, dict):
        return
    try:
        body = json.loads(json.dumps(case.body)) | {"model": "tiny"}
    except TypeError:  # an upload
        return
    for name in LENGTHS:
        if type(body.get(name)) is int:
            body[name] = min(body[name], 8)
    if case.path == "/v1/completions" and not body.get("prompt"):
        body["prompt"] = REQUIRED["prompt"]
    while True:
        reply = session.post(response.request.url, data=json.dumps(body), timeout=300)
        if reply.status_code >= 500 or re.search('"type":"(server|api)_error"', reply.text):
            raise AssertionError(f"{reply.text[-300:]} for {json.dumps(body)}")
        if reply.ok or (name := _blamed(reply.json()["error"], body)) is None:
            return
        if name in REQUIRED and body[name] != REQUIRED[name]:
            body[name] = REQUIRED[name]
        else:
            del body[name]


def _blamed(error: dict[str, Any], body: dict[str, Any]) -> str | None:
    """The field that the refusal names, or else the last one that is not as good as default."""
    suspects = [name for name in body if name != "model"]
    words = [error.get("param"), *re.findall(r"\w+", f"{error.get('param')} {error['message']}")]
    named = (word for word in words if word in suspects)
    others = (name for name in reversed(suspects) if body[name] != REQUIRED.get(name, ...))
    return next(named, next(others, None))
