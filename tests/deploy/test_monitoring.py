"""The alert rules and the dashboard's queries, run by promtool on made-up series."""

import json

import pytest

from tests.deploy import chart

TARGET = {"namespace": "models", "job": "galley", "instance": "a"}
RELEASE = {"namespace": "models", "job": "galley"}
CHAT = "/v1/chat/completions"
RULES = chart.CHART / "files/alerts.yaml"


def series(name, values, **labels):
    pairs = ",".join(f'{key}="{value}"' for key, value in (TARGET | labels).items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def counter(name, each_minute, **labels):
    return series(name, f"0+{each_minute}x60", **labels)


def requests(each_minute, status, route=CHAT):
    return counter("galley_requests_total", each_minute, route=route, status=status)


def scrapes(values):
    return series("galley_requests_total", values, route="/metrics", status=200)


def queue(within_10, within_60):
    counts = {"10.0": within_10, "60.0": within_60, "+Inf": within_60}
    return [counter("vllm:request_queue_time_seconds_bucket", n, le=le) for le, n in counts.items()]


def preempted(times):
    done = counter("vllm:request_success_total", 100)
    return [counter("vllm:num_preemptions_total", times), done]


def drafts(*positions):
    return [
        counter(f"galley_mtp_{what}_tokens_total", count, position=position)
        for position, counts in enumerate(positions)
        for what, count in zip(("accepted", "drafted"), counts, strict=True)
    ]


def pages(loops, read):
    done = counter("galley_ocr_pages_total", read, outcome="stop")
    return [counter("galley_ocr_loops_total", loops), done]


def refused(each_minute, cause):
    return [requests(100, 200), counter("galley_refusals_total", each_minute, cause=cause)]


# For each alert: its labels, the hours in which it fires, and those in which it must not.
CASES = {
    "GalleyDown": (
        {"job": "galley"},
        [[series("vllm:num_requests_running", "0x40 stale")]],
        [[series("vllm:num_requests_running", "0x60")]],
    ),
    "GalleyModelDown": (
        RELEASE | {"model_name": "m"},
        [[series("galley_model_up", "1x50 0x10", model_name="m")]],
        [[series("galley_model_up", "1x57 0x3", model_name="m")]],
    ),
    "GalleyReplicaUnreachable": (
        TARGET,
        [[series("up", "1x50 0x10")]],
        [[series("up", "1x57 0x3")]],
    ),
    "GalleyRestarting": (
        TARGET | {"route": "/metrics", "status": "200"},
        [[scrapes("1+4x20 1+4x10 1+4x10 1+4x20")]],
        [[scrapes("1+4x20 1+4x40")]],
    ),
    "GalleyErrors": (
        RELEASE,
        [[requests(95, 200), requests(5, 500)]],
        [
            [requests(99, 200), requests(1, 500), requests(50, 400)],
            [requests(10, 200), requests(12, 503, "/health/ready")],
        ],
    ),
    "GalleyOverloaded": (
        RELEASE,
        [refused(5, "limit_queue"), refused(5, "limit_queue_bytes")],
        [refused(50, "invalid_api_key"), refused(0, "limit_queue")],
    ),
    "GalleyQueueSlow": (RELEASE, [queue(50, 100)], [queue(99, 100), queue(0, 0)]),
    "GalleyCacheTooSmall": (RELEASE, [preempted(20)], [preempted(1)]),
    "GalleyMtpNotPaying": (
        RELEASE,
        [drafts((40, 100)), drafts((90, 100), (0, 100))],
        # Healthy; too few drafts to judge; the second position is not drafted under load.
        [drafts((90, 100), (60, 100)), drafts((0, 10)), drafts((90, 100), (0, 0))],
    ),
    "GalleyOcrLoops": (RELEASE, [pages(10, 100)], [pages(1, 100), pages(1, 1)]),
}


def promtool_test(folder, tests, rule_files=()):
    path = folder / "tests.json"
    tests = [{"interval": "1m"} | test for test in tests]
    path.write_text(json.dumps({"rule_files": list(map(str, rule_files)), "tests": tests}))
    return chart.run("promtool", "test", "rules", path)


@pytest.mark.parametrize("rule", chart.rules(), ids=lambda rule: rule["alert"])
def test_an_alert_fires_when_it_should_and_only_then(rule, tmp_path):
    labels, firing, quiet = CASES[rule["alert"]]
    alert = {"exp_labels": labels | rule["labels"], "exp_annotations": rule["annotations"]}
    asked = {"eval_time": "60m", "alertname": rule["alert"]}
    tests = [
        {"input_series": hour, "alert_rule_test": [asked | {"exp_alerts": expected}]}
        for hours, expected in ((firing, [alert]), (quiet, []))
        for hour in hours
    ]

    assert "SUCCESS" in promtool_test(tmp_path, tests, [RULES])


def test_the_rendered_rules_and_every_query_are_valid(tmp_path):
    objects = chart.render(chart.ROOT / "deploy/examples/ocr.yaml")
    queries = [query for panel in chart.panels().values() for query in panel]
    queries += [t["metadata"]["query"] for t in objects["ScaledObject"]["spec"]["triggers"]]
    records = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    groups = [*objects["PrometheusRule"]["spec"]["groups"], {"name": "queries", "rules": records}]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": groups}))

    report = chart.run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.json")

    assert f"SUCCESS: {len(queries) + len(CASES)} rules" in report


def test_the_draft_panels_show_acceptance(tmp_path):
    # The second position is drafted in half of the steps.
    hour = drafts((90, 120), (30, 60))
    hour.append(counter("vllm:generation_tokens_total", 240))
    for source, accepted, drafted in (("reference", 120, 240), ("context", 60, 240)):
        hour.append(counter("galley_accepted_tokens_total", accepted, source=source))
        hour.append(counter("galley_drafted_tokens_total", drafted, source=source))
    by_source = {'{source="reference"}': 0.5, '{source="context"}': 0.25}
    expected = {
        "Acceptance by source": by_source,
        "Share of the output that was drafted": by_source,
        "Acceptance by draft position": {'{position="0"}': 0.75, '{position="1"}': 0.5},
        "Tokens for each drafting step": {"{}": 2},
    }
    checks = [
        {
            "expr": chart.panels()[title][0],
            "eval_time": "30m",
            "exp_samples": [{"labels": key, "value": value} for key, value in samples.items()],
        }
        for title, samples in expected.items()
    ]

    assert "SUCCESS" in promtool_test(
        tmp_path, [{"input_series": hour, "promql_expr_test": checks}]
    )


def test_each_alert_is_documented():
    page = (chart.ROOT / "docs/reference/observability.md").read_text()

    assert [rule["alert"] for rule in chart.rules() if f"`{rule['alert']}`" not in page] == []
