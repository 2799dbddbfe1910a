"""The front's own series, and one page of them with every model's."""

from prometheus_client import Counter, Gauge

# vLLM's own series have this label.
LABEL = "model_name"
UP = Gauge("galley_model_up", "1 while a model serves.", [LABEL])
RESTARTS = Counter("galley_model_restarts", "Restarts of a model that had failed.", [LABEL])
# Each model counts the same requests in galley_requests_in_flight.
IN_FLIGHT = Gauge(
    "galley_front_requests_in_flight",
    "Admitted requests, for all the models together.",
)


def merge(own: bytes, models: dict[str, bytes]) -> bytes:
    """The format wants each family's samples together, under one HELP and one TYPE."""
    comments: dict[bytes, dict[bytes, bytes]] = {}
    samples: dict[bytes, list[bytes]] = {}
    for name, page in ((None, own), *models.items()):
        label, family = None if name is None else _label(name), b""
        for line in page.split(b"\n"):
            if line.startswith(b"# "):
                _, kind, family, *_ = line.split(b" ", 3)
                comments.setdefault(family, {}).setdefault(kind, line)
            elif line:
                samples.setdefault(family, []).append(_labelled(line, label))
    families = ((*lines.values(), *samples.get(family, ())) for family, lines in comments.items())
    return b"".join(line + b"\n" for lines in families for line in lines)


def _label(name: str) -> bytes:
    escaped = name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'{LABEL}="{escaped}"'.encode(errors="replace")


def _labelled(line: bytes, label: bytes | None) -> bytes:
    name, brace, rest = line.partition(b"{")
    if label is None or f',{LABEL}="'.encode() in b"," + rest:
        return line
    if brace:
        return b"%b{%b,%b" % (name, label, rest)
    return line.replace(b" ", b"{%b} " % label, 1)
