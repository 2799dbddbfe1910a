"""What can be known of the image without building it."""

import json
import re
import shutil
import zipfile

import pytest

from galley.server.cli.serve import check_exposure, make_parser, read_flags
from tests.cli.test_command import galley
from tests.deploy import chart, kubelet

DOCKERFILE = chart.ROOT / "Dockerfile"
INSTALL = chart.ROOT / "deploy/install.sh"


def targets():
    stages = re.split(r"^(?=FROM )", DOCKERFILE.read_text(), flags=re.MULTILINE)[1:]
    return {re.match(r"FROM \S+ AS (\w+)", stage)[1]: stage for stage in stages}


def findings(path):
    return json.loads(chart.run("dockerfile-utils", "lint", "--json", path))


def test_the_dockerfile_is_clean(tmp_path):
    assert findings(DOCKERFILE) == []
    (tmp_path / "Dockerfile").write_text(DOCKERFILE.read_text().replace("EXPOSE", "EXPOSED"))
    with pytest.raises(chart.RefusedError, match="EXPOSED"):
        findings(tmp_path / "Dockerfile")


def test_the_scripts_are_clean():
    assert chart.run("shellcheck", INSTALL, *(chart.ROOT / ".ci").iterdir()) == ""


@pytest.mark.parametrize(("target", "gpus"), [("cpu", 0), ("gpu", 1)])
def test_a_target_is_pinned_and_fits_the_chart(target, gpus):
    stage = targets()[target]
    (pod,) = chart.pods(chart.render({"gpus": gpus, "apiKeys": {"anonymous": True}}))
    container, context = chart.container(pod), pod["spec"]["securityContext"]

    def last(instruction):
        return re.findall(rf"^{instruction} (.*)", stage, re.MULTILINE)[-1]

    assert re.fullmatch(r"\S+:\d\S*@sha256:[0-9a-f]{64} AS \w+", last("FROM"))
    assert f"install.sh engine {target}\n" in stage
    assert "install.sh documents\n" in stage
    assert f"--target {target} --tag {container['image']} " in DOCKERFILE.read_text()
    assert last("USER") == f"{context['runAsUser']}:{context['runAsGroup']}" != "0:0"
    assert json.loads(last("ENTRYPOINT")) == container["command"]
    writable = tuple(m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly"))
    for name in ("HOME", "HF_HOME"):
        assert re.search(rf" {name}=(\S+)", stage)[1].startswith(writable)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_image_wants_a_key_unless_told_otherwise(target, tmp_path, monkeypatch):
    for name, value in re.findall(r" (GALLEY_\w+)=(\S+)", targets()[target]):
        monkeypatch.setenv(name, value)

    def check(*words):
        check_exposure(*read_flags(make_parser(), list(words))[:2])

    refused = galley("serve", "--port", 0, engine=True)
    assert refused.returncode == 1
    assert "GALLEY_ANONYMOUS=allow" in refused.stderr
    for line in ("--api-key one", "--host 127.0.0.1", "--uds socket", "--anonymous allow"):
        check(*line.split())

    objects = chart.render({"apiKeys": {"anonymous": True}})
    for name, value in kubelet.prepare(objects, chart.pods(objects)[0], tmp_path)[1].items():
        monkeypatch.setenv(name, value)
    check()


def test_the_image_and_the_makefile_use_one_uv():
    image, make = (
        set(re.findall(r"uv==[\d.]+", path.read_text()))
        for path in (INSTALL, chart.ROOT / "Makefile")
    )

    assert image == make != set()


def test_the_build_context_makes_a_whole_wheel(tmp_path):
    context = tmp_path / "context"
    for name in re.findall(r"^!(.*)", (chart.ROOT / ".dockerignore").read_text(), re.MULTILINE):
        source, copy = chart.ROOT / name, context / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, copy, symlinks=True, ignore=lambda *_: ["__pycache__"])
        else:
            shutil.copy(source, copy)

    chart.run("uv", "build", "--wheel", context, "--out-dir", tmp_path)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    sources = {
        f"galley/{path.relative_to(chart.ROOT)}"
        for link in (chart.ROOT / "src/galley").iterdir()
        if link.is_symlink()
        for path in link.resolve().rglob("*.*")
        if path.suffix != ".pyc"
    }
    assert "galley/recipes/models/llama.yaml" in sources
    assert sources - packed == set()
