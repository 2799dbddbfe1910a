"""When look-up drafts are on, and what is said when they are not. No engine starts."""

from unittest import mock

import pytest
from vllm import ModelRegistry
from vllm.multimodal.media import connector
from vllm.renderers.base import BaseRenderer

from galley.server.core import attempt
from galley.server.core.errors import StartupError
from galley.server.engine.features import plugin
from galley.server.engine.features.drafts import feature
from support import shapes
from tests.engine.features.mtp.planning import decide

NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}']


@pytest.fixture(scope="module")
def ocr(tmp_path_factory):
    # The model's plugin changes vLLM in this process, which other tests share.
    with (
        mock.patch.dict(ModelRegistry.models),
        mock.patch.object(connector, "ImageMediaIO", connector.ImageMediaIO),
        mock.patch.object(BaseRenderer, "__init__", BaseRenderer.__init__),
        mock.patch.object(plugin, "_installed", set()),
    ):
        yield shapes.write("deepseek-ocr-small", tmp_path_factory.mktemp("ocr"))


def test_auto_is_on_for_ocr_and_off_for_chat(ocr, model):
    launch = decide(ocr)
    assert launch.decisions["drafts"] == ("on", "this is an OCR model")
    assert launch.args.speculative_config == {"method": "ngram_gpu", "num_speculative_tokens": 15}
    assert decide(ocr, "--drafts", "off").args.speculative_config is None
    assert decide(model).args.speculative_config is None
    assert decide(model, "--drafts", "on", runner="V1").plugins["drafts"]["v2"] is False


def test_a_failed_start_gives_up_only_drafts_that_nobody_asked_for(ocr):
    assert decide(ocr).chosen_drafting == ("drafts",)
    assert decide(ocr, "--drafts", "on").chosen_drafting == ()
    again = attempt.Attempt({}, given_up={"drafts": "No memory."})
    with mock.patch.object(attempt, "current", again):
        launch = decide(ocr)
    assert launch.decisions["drafts"] == ("off", "the start with it failed: No memory.")
    assert (launch.args.speculative_config, launch.chosen_drafting) == (None, ())


def test_the_operators_own_config_wins(ocr, model):
    for launch in (decide(ocr, *NGRAM), decide(model, *NGRAM, "--drafts", "on")):
        assert launch.args.speculative_config == {"method": "ngram", "num_speculative_tokens": 2}
        assert "drafts" not in launch.plugins


def test_it_joins_mtp_and_leaves_its_config(tmp_path):
    folder = shapes.write("deepseek-v3", tmp_path)
    launch = decide(folder, "--load-format", "dummy", "--drafts", "on")
    assert launch.args.speculative_config["method"] == "mtp"
    assert launch.plugins["drafts"]["with_mtp"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--pipeline-parallel-size", "2"], "--pipeline-parallel-size"),
        (["--data-parallel-size", "2"], "share experts"),
        (["--logits-processors", "my.own:Processor"], "--logits-processors"),
        (["--enable-trace-replay"], "--enable-trace-replay"),
    ],
)
def test_a_conflict_turns_auto_off_and_stops_a_start_that_asks(ocr, flags, reason):
    launch = decide(ocr, *flags, runner="V1")
    assert launch.args.speculative_config is None
    assert reason in launch.decisions["drafts"][1]
    with pytest.raises(StartupError, match=f"--drafts on cannot be used.*{reason}"):
        decide(ocr, *flags, "--drafts", "on", runner="V1")


def test_on_a_gpu_graphs_are_widened_unless_the_operator_chose_sizes(model):
    def sizes(*flags):
        with mock.patch.object(feature, "current_platform", **{"is_cpu.return_value": False}):
            launch = decide(model, "--drafts", "on", "--no-enforce-eager", *flags)
        return launch.args.cudagraph_capture_sizes

    assert max(sizes()) == 256 * 8
    assert max(sizes("--max-num-seqs", "50")) == 896
    assert sizes("--max-num-seqs", "8") is None  # vLLM's own reach 8 x 16.
    assert sizes("--max-cudagraph-capture-size", "64") is None
