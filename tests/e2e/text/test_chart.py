"""What the Helm chart counts on, in the server that it started."""

import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy import chart

# Prometheus adds these to what it scrapes.
TARGET_SERIES, TARGET_LABELS = {"up"}, {"namespace", "job"}


@pytest.fixture(autouse=True)
def needs_helm():
    chart.tool("helm")


@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_passes_with_no_key(smollm, probe):
    container = chart.container(smollm.pod)
    target = container[probe]["httpGet"]
    (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == target["port"])

    reply = httpx.get(f"http://127.0.0.1:{port}{target['path']}", trust_env=False)

    assert (reply.status_code, reply.json()) == (200, {"status": "ready"})


def test_the_mounted_recipe_clamps_and_the_reply_says_so(smollm):
    raw = smollm.client.completions.with_raw_response.create(
        model=smollm.model, prompt="Hi", max_tokens=1, extra_body={"repetition_penalty": 9}
    )

    name, value = raw.headers["x-galley-clamped"].split("=")
    assert (name, float(value)) == ("repetition_penalty", 5)


def test_a_key_added_to_the_secret_works_without_a_restart(smollm):
    def status():
        return smollm.http.get("/v1/models", headers={"Authorization": "Bearer next"}).status_code

    assert status() == 401
    with Path(smollm.variables["GALLEY_API_KEY_FILE"]).open("a") as file:
        file.write("\nnext")
    deadline = time.monotonic() + 60
    while status() != 200 and time.monotonic() < deadline:
        time.sleep(0.2)
    assert status() == 200


def test_every_series_that_is_charted_or_alerted_on_exists(smollm):
    from galley.server.engine.features.mtp import monitor
    from galley.server.several import metrics as several

    smollm.client.completions.create(model=smollm.model, prompt="Hi", max_tokens=2)
    smollm.http.get("/v1/models/unknown")
    families = list(text_string_to_metric_families(smollm.http.get("/metrics").text))
    # A counter with labels has no sample until it first counts.
    labels = {f"{family.name}_total": set() for family in families if family.type == "counter"}
    labels |= {sample.name: set(sample.labels) for family in families for sample in family.samples}
    # This model has no MTP.
    drafted, accepted, *_ = monitor._series()
    labels |= {f"{c._name}_total": set(c._labelnames) for c in (drafted, accepted)}
    labels[several.UP._name] = set(several.UP._labelnames)
    labels |= {name: set() for name in TARGET_SERIES}

    scaler = chart.render(chart.ROOT / "deploy/examples/ocr.yaml")["ScaledObject"]
    queries = [trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]]
    queries += [rule["expr"] for rule in chart.rules()]
    queries += [query for panel in chart.panels().values() for query in panel]
    for query in queries:
        assert chart.selectors(query), query
        for name, selected in chart.selectors(query):
            assert name in labels
            assert selected - TARGET_LABELS <= labels[name], name
