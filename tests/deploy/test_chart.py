import base64
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import galley
from galley.recipes import resolve
from galley.server.cli.serve import make_parser
from galley.server.core.options import variable
from galley.server.guards.settings import GuardSettings
from galley.server.several.plans import read_plans
from support.serving import MINILM, SMOLLM
from tests.deploy import chart, kubelet
from tests.recipes.checkpoints import FAMILIES, write

KEYS = {"apiKeys": {"keys": ["one", "two"]}}
GROUP = {"LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "localhost"}


def parsed(objects, pod, root, monkeypatch):
    """Galley's settings in that pod, and the words that are left for vLLM."""
    command, env = kubelet.prepare(objects, pod, root, GROUP)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    parser = make_parser()
    known = {variable(flag) for flag in parser._option_string_actions}
    assert {name for name in env if name.startswith("GALLEY_")} <= known
    assert command[:2] == ["galley", "serve"]
    return parser.parse_known_args(command[2:])


def test_the_chart_has_galleys_version():
    described = yaml.safe_load((chart.CHART / "Chart.yaml").read_text())

    assert described["appVersion"] == galley.__version__


@pytest.mark.parametrize("example", chart.EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_clean_and_galley_takes_what_it_renders(example, tmp_path, monkeypatch):
    chart.run("helm", "lint", "--strict", chart.CHART, "-f", example)
    values = yaml.safe_load(example.read_text())
    objects = chart.render(values | KEYS)
    pod = chart.pods(objects)[0]

    ours, theirs = parsed(objects, pod, tmp_path / "pod", monkeypatch)

    if "models" in values:
        plans = [(plan.model, plan.own) for plan in read_plans(make_parser(), theirs)]
        assert plans[1:] == [(MINILM, {}), (SMOLLM, {"served-model-name": "chat"})]
    else:
        assert theirs[0] == values["model"]
    assert ours.api_key_file.read_text().split() == ["one", "two"]
    unroute = int(chart.container(pod)["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["spec"]["terminationGracePeriodSeconds"] > unroute + ours.shutdown_timeout
    if "recipe" in values:
        recipe = resolve(write(tmp_path / "model", **FAMILIES["deepseek-r1"]), ours.recipe)
        assert recipe.name == "deepseek-r1 + recipe.yaml"


def test_values_reach_the_server_as_they_were_written(tmp_path, monkeypatch):
    recipe = '# caf\u00e9: "quoted" {{ .Values }}\r\nmtp: null\n\n\ntemplate: own.jinja'
    template = "  {{ bos_token }}<｜User｜> & \\n\t\n"
    values = KEYS | {
        "args": ["--max-model-len", 1048576, "-cc", {"mode": 0}, "--served-model-name", "a: #b"],
        "limits": {"queue": 2000000, "body_bytes": "128MiB"},
        "env": {"BIG": 10000000, "NO": "no", "ZERO": 0},
        "hfToken": {"value": "hf_secret"},
        "recipe": recipe,
        "files": {"own.jinja": template},
        "drainSeconds": 0,
    }
    objects = chart.render(values)
    (pod,) = chart.pods(objects)

    ours, theirs = parsed(objects, pod, tmp_path, monkeypatch)

    words = ["--max-model-len", "1048576", "-cc", '{"mode":0}', "--served-model-name", "a: #b"]
    assert theirs[1:] == words
    limits = GuardSettings.from_args(ours).limits
    assert (limits.queue, limits.body_bytes) == (2_000_000, 128 << 20)
    assert (ours.host, ours.shutdown_timeout, ours.log_format) == ("0.0.0.0", 0, "json")
    found = [os.environ[name] for name in ("BIG", "NO", "ZERO", "HF_TOKEN")]
    assert found == ["10000000", "no", "0", "hf_secret"]
    assert objects["ConfigMap"]["data"] == {"recipe.yaml": recipe, "own.jinja": template}
    assert "hf_secret" not in json.dumps(pod)


def test_a_new_recipe_replaces_the_pods_and_a_new_key_does_not():
    def pod(**values):
        return chart.pods(chart.render(KEYS | {"recipe": "mtp: null"} | values))

    assert pod() == pod(apiKeys={"keys": ["three"]}) != pod(recipe="mtp: {tokens: 1}")


@pytest.mark.parametrize("count", [["--api-server-count", 2], ["--api_server_count=2"]])
def test_a_worker_has_the_leaders_recipe_and_no_frontend(count, tmp_path, monkeypatch):
    values = {"nodes": 2, "args": [*count, "-tp", 2], "recipe": "mtp: null"}
    objects = chart.render(KEYS | values)
    leader, worker = chart.pods(objects)

    ours, theirs = parsed(objects, worker, tmp_path, monkeypatch)

    assert (ours.headless, ours.api_server_count, ours.api_key_file) == (True, None, None)
    assert theirs[1:] == ["--nnodes=2", "--node-rank=1", "--master-addr=localhost", "-tp", "2"]
    assert ours.recipe.endswith("/recipe.yaml")
    served = objects["Service"]["spec"]["selector"].items()
    assert served <= leader["metadata"]["labels"].items()
    assert not served <= worker["metadata"]["labels"].items()
    assert objects["Service"]["metadata"]["name"] != objects["LeaderWorkerSet"]["metadata"]["name"]


@pytest.mark.parametrize("replicas", [1, 3])
def test_with_no_store_given_no_pod_keeps_one_of_its_own(replicas, tmp_path, monkeypatch):
    objects = chart.render(KEYS | {"replicas": replicas})

    assert parsed(objects, chart.pods(objects)[0], tmp_path, monkeypatch)[0].store == "none"


def test_replicas_get_one_database_from_a_secret(tmp_path, monkeypatch):
    url = "postgresql://galley:password@database/galley"
    objects = chart.render(KEYS | {"replicas": 3, "store": {"existingSecret": "db", "days": 7}})
    data = {"url": base64.b64encode(f"{url}\n".encode())}
    objects["db"] = {"kind": "Secret", "metadata": {"name": "db"}, "data": data}

    ours, _ = parsed(objects, chart.pods(objects)[0], tmp_path, monkeypatch)

    assert (ours.store, ours.store_days) == (url, 7)
    assert objects["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 1


@pytest.mark.parametrize(
    ("values", "capacity"),
    [({}, 4 << 30), ({"nodes": 2, "limits": {"store_bytes": "1GiB"}}, 1 << 30)],
)
def test_a_store_on_a_claim_fits_it_and_has_one_pod(values, capacity, tmp_path, monkeypatch):
    objects = chart.render(KEYS | values | {"store": {"size": "5Gi"}})
    server, *workers = chart.pods(objects)

    ours, _ = parsed(objects, server, tmp_path, monkeypatch)

    assert Path(ours.store).parent.is_relative_to(tmp_path) and Path(ours.store).parent.is_dir()
    assert GuardSettings.from_args(ours).limits.store_bytes == capacity
    claim = json.dumps({"claimName": objects["PersistentVolumeClaim"]["metadata"]["name"]})
    assert claim in json.dumps(server) and claim not in json.dumps(workers)
    assert '{"maxSurge": 0, "maxUnavailable": 1}' in json.dumps(objects)


def test_a_worker_waits_for_its_leader_to_stop():
    with socket.create_server(("127.0.0.1", 0)) as leader:
        leader.settimeout(60)
        objects = chart.render(KEYS | {"nodes": 2, "port": leader.getsockname()[1]})
        hook = chart.container(chart.pods(objects)[1])["lifecycle"]["preStop"]["exec"]["command"]
        waiting = subprocess.Popen([sys.executable, *hook[1:]], env=GROUP)
        for _ in range(2):
            leader.accept()[0].close()
        assert waiting.poll() is None

    assert waiting.wait(60) == 0


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    ("kind", "scaler"), [("keda", "ScaledObject"), ("hpa", "HorizontalPodAutoscaler")]
)
def test_the_autoscaler_alone_sets_the_workloads_size(nodes, kind, scaler):
    scaling = {"enabled": True, "kind": kind, "prometheusUrl": "http://prometheus"}
    values = {"nodes": nodes, "autoscaling": scaling, "monitoring": {"serviceMonitor": True}}
    objects = chart.render(KEYS | values)

    target = objects[scaler]["spec"]["scaleTargetRef"]
    workload = objects[target["kind"]]
    assert target["apiVersion"] == workload["apiVersion"]
    assert target["name"] == workload["metadata"]["name"]
    assert "replicas" not in workload["spec"]
    assert "vllm:num_requests_waiting" in json.dumps(objects[scaler])


def test_alerts_and_the_dashboard_read_only_their_own_release():
    objects = chart.render(chart.ROOT / "deploy/examples/ocr.yaml", release="ocr", namespace="n")
    (group,) = objects["PrometheusRule"]["spec"]["groups"]
    (dashboard,) = map(json.loads, objects["ConfigMap"]["data"].values())
    queries = [rule["expr"] for rule in group["rules"]]
    queries += [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ())]

    own = f'{{namespace="n",job="{objects["Service"]["metadata"]["name"]}"'
    assert all(query.count("{") == query.count(own) > 0 for query in queries)
    scraped = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert scraped.items() <= objects["Service"]["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"apiKeys": {}}, "exactly one of apiKeys"),
        ({"apiKeys": {"keys": ["a"], "anonymous": True}}, "exactly one of apiKeys"),
        ({"apiKeys": {"keys": [""]}}, "keys"),
        ({"models": ["a/b", "c/d"], "nodes": 2}, "Several models share one pod"),
        ({"models": [{"name": "a/b"}]}, "model"),
        ({"models": ["a/b"], "args": ["--config", "x.yaml"]}, "the items of `models`"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"cache": {"sise": "1Gi"}}, "sise"),
        ({"args": ["--port=9000"]}, "Use `port`"),
        ({"args": ["--shutdown_timeout", 900]}, "Use `drainSeconds`"),
        ({"args": ["--max-model-len 4096"]}, "two items"),
        ({"args": ["--recipe", "none"], "recipe": "mtp: null"}, "extends"),
        ({"env": {"GALLEY_PORT": 1}}, "Use `port`"),
        ({"replicas": 2, "cache": {"size": "1Gi", "accessMode": "ReadWriteOnce"}}, "one pod"),
        ({"replicas": 2, "store": {"size": "1Gi"}}, "PostgreSQL"),
        ({"autoscaling": {"enabled": True}, "store": {"existingClaim": "a"}}, "PostgreSQL"),
        ({"store": {"size": "1Gi", "existingSecret": "a"}}, "only one of store"),
        ({"args": ["--store", "/tmp/store.db"]}, "Use `store`"),
        ({"env": {"GALLEY_STORE": "/tmp/store.db"}}, "Use `store`"),
        ({"autoscaling": {"enabled": True}}, "prometheusUrl"),
        ({"monitoring": {"alerts": True}}, "serviceMonitor"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_with_the_way_out(values, advice):
    with pytest.raises(chart.RefusedError, match=advice):
        chart.render(KEYS | values)
