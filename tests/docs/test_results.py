"""The result files, and the pages that are rendered from them."""

import argparse
import json
import shutil
import subprocess
import sys

import pytest

from support import ROOT, paired, results


def render(*words):
    command = [sys.executable, "-m", "benchmarks.render", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A copy of the pages and the results, to which benchmarks now write."""
    for folder in ("docs", "benchmarks/results"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(results, "FOLDER", tmp_path / "benchmarks/results")
    return tmp_path


@pytest.fixture
def benchmark(clone, monkeypatch):
    def start(name, *words):
        parser = argparse.ArgumentParser()
        parser.add_argument("--rounds", type=int, default=6)
        parser.add_argument("--only")
        monkeypatch.setattr(sys, "argv", [name, *words])
        return results.parse(name, parser, free=["only"], flags="the servers")[1]

    return start


def test_the_pages_are_up_to_date():
    done = render("--check")
    assert done.returncode == 0, done.stderr


def test_a_new_result_makes_the_page_stale_until_it_is_rendered(clone, benchmark):
    benchmark("tool_calls").save("calls", [("Galley", [1234.5, 1000, 2000])], ["server", "score"])
    assert "docs/results.md is out of date" in render("--check", "--root", clone).stderr

    assert render("--root", clone).returncode == 0
    assert render("--check", "--root", clone).returncode == 0
    page = (clone / "docs/results.md").read_text()
    block = page.partition("<!-- results: tool_calls -->")[2].partition("<!-- end -->")[0]
    assert "| Galley | 1,234 (1,000 to 2,000) |" in block
    assert results.environment()["machine"] in block
    assert "Carried over" not in block


def test_a_result_that_no_page_shows_is_an_error(clone, benchmark):
    benchmark("stress").save("new", [{"measure": 1}])
    assert "No page shows stress new" in render("--root", clone).stderr


@pytest.mark.parametrize("words", [["--rounds", "1"], ["--", "--enforce-eager"], ["--no-record"]])
def test_a_trial_leaves_the_file_alone(benchmark, words):
    recorder = benchmark("stress", *words)
    before = recorder.path.read_bytes()
    recorder.save("burst", [{"measure": 1}])
    assert recorder.path.read_bytes() == before


def test_a_run_replaces_only_its_parts_and_names_its_options(benchmark):
    first = benchmark("new", "--only", "a")
    first.save("a", [{"x": 1}])
    first.save("b", [{"x": 2}])
    second = benchmark("new", "--rounds", "2", "--record")
    second.save("b", [{"x": float("inf")}])
    assert [(run["options"], run["parts"]) for run in json.loads(first.path.read_text())] == [
        ({}, {"a": [{"x": 1}]}),
        ({"rounds": 2}, {"b": [{"x": "failed"}]}),
    ]

    second.save("a", [{"x": 3}])
    assert [list(run["parts"]) for run in results.load(first.path)] == [["b", "a"]]


def test_the_bystanders_runs_add_up_in_its_summary(clone, benchmark):
    (results.FOLDER / "bystander.json").unlink(missing_ok=True)
    header = ["server", "request", "status", "longest pause, s", "slowest probe, s"]
    for number, waits in enumerate([(0.1, 0.1), (0.2, 0.9), (0.1, 1.5), (float("inf"), 0.1)]):
        recorder = benchmark("bystander", "--rounds", str(number), "--record")
        recorder.save(f"galley: r{number}", [("galley", f"r{number}", "200", *waits)], header)
    assert render("--root", clone).returncode == 0

    page = (clone / "docs/results.md").read_text()
    assert "| galley | 4 | 2 |" in page
    assert page.index("| r3 | 200 | failed |") < page.index("| r2 |") < page.index("| r1 |")
    assert page.count("`bystander`: ") == 4


def test_every_run_says_where_it_came_from():
    paths = list(results.FOLDER.glob("*.json"))
    assert paths
    writers = (path.read_text() for path in ROOT.glob("benchmarks/**/*.py"))
    scripts = "".join(text for text in writers if "results.parse(" in text)
    for path in paths:
        assert f'"{path.stem}"' in scripts, f"nothing writes {path.name}"
        for run in results.load(path):
            assert all(run[key] for key in ("machine", "versions", "date", "commit", "parts"))


@pytest.mark.parametrize(
    ("kept", "lost", "gained", "failure"),
    [
        (7, 0, 0, None),
        (300, 12, 9, None),
        (7, 0, 20, None),
        (2, 5, 0, "5 answers got worse and 0 better"),
        (300, 30, 9, "30 answers got worse and 9 better"),
        (4, 0, 0, "too few answers right"),
    ],
)
def test_the_accuracy_check_fails_on_a_loss_that_chance_does_not_explain(
    kept, lost, gained, failure
):
    scores = [(1, 1)] * kept + [(0, 1)] * lost + [(1, 0)] * gained + [(0, 0)] * 50
    found = paired.regression(scores)
    assert found is None if failure is None else failure in found
