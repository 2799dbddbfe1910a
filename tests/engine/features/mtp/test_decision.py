"""When MTP turns itself on, and what it says when it does not. No engine starts."""

import contextlib
import json
import logging
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.platforms import current_platform

from galley.server.core import attempt
from galley.server.core.attempt import Attempt
from galley.server.core.errors import StartupError
from galley.server.engine.features.mtp import speculator
from galley.server.engine.startup import plan
from support import shapes
from support.tiny_deepseek.model import Model
from tests.engine.features.mtp import families
from tests.engine.features.mtp.planning import decide, write_header

DRAFT = "model.layers.2."
BY_LOAD = "num_speculative_tokens_per_batch_size"
with torch.device("meta"):
    NAMES = list(Model(shapes.SHAPES["deepseek-v3"]).state_dict())
TARGET = [name for name in NAMES if not name.startswith(DRAFT)]


@pytest.fixture
def write(tmp_path):
    def write(names=NAMES, shape="deepseek-v3", folder="model", **changes):
        folder = shapes.write(shape, tmp_path / folder, **changes)
        write_header(folder / "model.safetensors", names)
        return folder

    return write


def assert_off(folder, reason, *flags, **options):
    """Auto serves without MTP and says why; asking for it is an error with the same cause."""
    launch = decide(folder, *flags, **options)
    assert launch.args.speculative_config is None
    assert launch.decisions["mtp"][0] == "off"
    assert reason in launch.decisions["mtp"][1]
    with pytest.raises(StartupError, match="--mtp 3") as raised:
        decide(folder, *flags, "--mtp", "3", **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def k_of(folder, *flags, **options):
    return decide(folder, *flags, **options).args.speculative_config["num_speculative_tokens"]


def test_auto_takes_the_recipes_k_and_a_flag_overrules_it(write):
    folder = write()
    assert decide(folder).args.speculative_config["method"] == "mtp"
    assert k_of(folder) == 3
    assert k_of(folder, "--mtp", "2") == 2
    assert k_of(folder, "--mtp", "1", "--recipe", "none") == 1
    assert decide(folder, "--mtp", "off").args.speculative_config is None
    assert decide(folder, "--recipe", "none").decisions["mtp"] == ("off", "the recipe names no MTP")


def test_a_config_that_promises_a_layer_is_not_believed(write):
    logger = logging.getLogger("galley.server.engine.base.launch")
    with mock.patch.object(logger, "info") as info:
        error = assert_off(write(TARGET), "no tensor under model.layers.2.")
    assert "no tensor under model.layers.2." in error
    assert any(call.args[1:3] == ("mtp", "off") for call in info.call_args_list)


def test_with_dummy_weights_the_config_alone_decides(write):
    assert k_of(write(TARGET), "--load-format", "dummy") == 3
    bare = write(folder="bare", num_nextn_predict_layers=0)
    assert_off(bare, "declares no MTP layer", "--load-format", "dummy")


def test_a_family_without_mtp(write):
    with pytest.raises(StartupError, match="vLLM has no MTP for LlamaForCausalLM"):
        decide(write(shape="llama"), "--mtp", "2")


def test_a_partial_layer_names_what_it_lacks(write):
    names = [name for name in NAMES if name != f"{DRAFT}mlp.experts.7.up_proj.weight"]
    assert_off(write(names), "lacks model.layers.2.mlp.experts.7.up_proj")


def test_k_beyond_the_layers_must_be_a_multiple(write):
    second = [name.replace(DRAFT, "model.layers.3.") for name in NAMES]
    folder = write([*NAMES, *second], num_nextn_predict_layers=2)
    assert_off(folder, "must be a multiple of 2, which 3 is not")
    assert k_of(folder, "--mtp", "4") == 4
    assert_off(write(folder="half", num_nextn_predict_layers=3), "lacks model.layers.3.enorm")


def test_an_index_is_held_against_the_shards(write):
    folder = write()
    (folder / "model.safetensors").unlink()
    shards = dict.fromkeys(NAMES, "b.safetensors") | dict.fromkeys(TARGET, "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    write_header(folder / "a.safetensors", TARGET)
    assert_off(folder, "no tensor under")
    write_header(folder / "b.safetensors", set(NAMES) - set(TARGET))
    assert k_of(folder) == 3


@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", b"", b"\x09"])
def test_a_file_that_is_not_safetensors(write, content):
    folder = write()
    (folder / "model.safetensors").write_bytes(content)
    assert_off(folder, "is not a safetensors file")


def test_a_file_that_is_cut_short(write):
    file = write() / "model.safetensors"
    save_file({name: torch.zeros(4) for name in NAMES}, file)
    file.write_bytes(file.read_bytes()[:-1])
    assert_off(file.parent, "cut short")


def test_a_quantised_checkpoint_with_a_plain_draft_must_exclude_it(write):
    def linear(names):
        return [name for name in names if "_proj" in name and "eh_proj" not in name]

    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    whole = NAMES + [f"{name}_scale_inv" for name in linear(NAMES)]
    assert k_of(write(whole, quantization_config=fp8)) == 3
    partly = NAMES + [f"{name}_scale_inv" for name in linear(TARGET)]
    assert_off(write(partly, quantization_config=fp8), "there are no scales for model.layers.2.")
    plain = [name.removesuffix(".weight") for name in linear(NAMES) if name.startswith(DRAFT)]
    assert k_of(write(partly, quantization_config=fp8 | {"modules_to_not_convert": plain})) == 3


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--structured-outputs-config", '{"backend": "lm-format-enforcer"}'], "lm-format"),
        (["--hf-overrides", '{"hidden_size": 256}'], "changes hidden_size"),
        (["--enable-dbo"], "--enable-dbo"),
        (["-pp", "2"], "pipeline parallelism"),
        (["--load-format", "sharded_state"], "holds no draft"),
        (["-dcp", "2", "--cp-kv-cache-interleave-size", "16"], "--cp-kv-cache-interleave-size"),
        (["--enable-lora", "--max-num-seqs", "64", "--max-num-batched-tokens", "255"], "least 256"),
        (["--logits-processors", "some.module:Processor"], "--logits-processors"),
    ],
)
def test_what_the_operator_asked_for_comes_first(write, flags, reason):
    assert reason in assert_off(write(), reason, *flags, runner="V1")


@pytest.mark.parametrize(
    ("name", "own_embedding", "reason"),
    [
        ("qwen3-next", False, "cannot run this model's draft"),
        ("qwen3.5", False, None),
        ("glm-4-moe", False, None),
        ("glm-4-moe-lite", False, "an embedding of its own"),
        ("glm-4-moe-lite", True, None),
    ],
)
def test_a_pipeline_drafts_only_where_its_last_stage_can(tmp_path, name, own_embedding, reason):
    folder = families.write(name, tmp_path)
    names = set(load_file(folder / "model.safetensors"))
    if not own_embedding:
        write_header(folder / "model.safetensors", names - {f"{DRAFT}embed_tokens.weight"})
    flags = ["--no-enable-prefix-caching", "-pp", "2"]
    if reason:
        assert_off(folder, reason, *flags)
    else:
        assert k_of(folder, *flags) == 1


def test_only_our_own_choice_may_be_given_up(write, tmp_path):
    (tmp_path / "own.yaml").write_text("engine: {speculative_config: {method: mtp}}")
    asked = [["--mtp", "3"], ["--spec-tokens", "3"], ["--recipe", str(tmp_path / "own.yaml")]]

    assert decide(write()).chosen_drafting == ("mtp",)
    assert [decide(write(), *flags).chosen_drafting for flags in asked] == [()] * 3


@pytest.mark.parametrize(
    ("line", "state"),
    [
        ("", "ours"),
        ("-dp 2", "ours"),
        ("--headless", "shared"),
        ("-tp 2 --nnodes 2", "shared"),
        ("-dp 2 --data-parallel-size-local 1", "shared"),
        ("-dp 2 --data-parallel-size-local 1 -tp 3", "ours"),
    ],
)
def test_nodes_give_it_up_only_while_they_would_all_do_so(write, line, state):
    launch = decide(write(shape="llama"), *line.split(), runner="V1")
    with (
        mock.patch.object(attempt, "current", Attempt({})) as current,
        mock.patch.object(type(launch), "chosen_drafting", ("mtp",)),
        mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER="0"),
        pytest.raises(ValueError) if "-tp 3" in line else contextlib.nullcontext(),
    ):
        plan.make_config(launch)

    assert (current.optional, current.shared) == (("mtp",), state == "shared")


def test_after_a_failed_start_it_is_off_with_that_reason(write):
    with mock.patch.object(attempt, "current", Attempt({}, given_up={"mtp": "No memory."})):
        assert decide(write()).decisions["mtp"] == ("off", "the start with it failed: No memory.")


def test_the_anchored_window_comes_first(write):
    changes = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
    folder = write(shape="llama", num_nextn_predict_layers=1, **changes)
    assert k_of(folder, "--load-format", "dummy") == 1
    assert_off(folder, "anchored window", "--load-format", "dummy", "--anchored-window", "128")


def test_only_the_v1_runner_cannot_draft_beside_the_blocker(write, tmp_path):
    (tmp_path / "own.yaml").write_text("blocker: {ngram_size: 3, window_size: 64}")
    flags = ["--recipe", str(tmp_path / "own.yaml")]
    assert_off(write(), "n-gram blocker", *flags, runner="V1")
    assert k_of(write(), *flags) == k_of(write(), runner="V1") == 3


def test_a_recurrent_model_on_a_cpu_keeps_its_prefix_cache(tmp_path):
    folder = families.write("qwen3.5", tmp_path)
    assert_off(folder, "--no-enable-prefix-caching", runner="V1")
    assert k_of(folder, "--no-enable-prefix-caching", runner="V1") == 1


def test_what_does_not_conflict_leaves_it_on(write):
    assert k_of(write(), "--logits-processors", "some.module:Processor") == 3
    assert k_of(write(), "--hf-overrides", '{"hidden_size": 512, "bos_token_id": 2}') == 3


@pytest.mark.parametrize(
    ("flags", "k"),
    [
        (["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'], 2),
        (["--speculative-config", '{"method": "deepseek_mtp", "num_speculative_tokens": 1}'], 1),
        (["--speculative-config", '{"num_speculative_tokens": 2}'], 2),
        (["--speculative-config.num_speculative_tokens", "2"], 2),
        (["--spec-method", "mtp", "--spec-tokens", "2"], 2),
        (["--speculative-config", '{"method": "mtp"}'], 3),
    ],
)
def test_vllms_own_flags_work_and_are_checked(write, flags, k):
    config = decide(write(), *flags).args.speculative_config
    assert config == {"method": "mtp", "num_speculative_tokens": k}
    with pytest.raises(StartupError, match="no tensor under"):
        decide(write(TARGET), *flags)


def test_another_kind_of_draft_is_left_to_vllm(write):
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}
    launch = decide(write(TARGET), "--speculative-config", json.dumps(ngram))
    assert launch.args.speculative_config == ngram
    assert launch.decisions["mtp"][0] == "off"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--mtp", "off", "--speculative-config", '{"method": "mtp"}'], "Give only one"),
        (["--speculative-config", '{"num_speculative_tokens": 0}'], "positive integer, not 0"),
        (["--speculative-config", '{"num_speculative_tokens": "3"}'], "positive integer, not '3'"),
        (["--speculative-config", "[3]"], "JSON object"),
    ],
)
def test_flags_that_make_no_sense(write, flags, error):
    with pytest.raises(StartupError, match=error):
        decide(write(), *flags)


def test_k_falls_with_load_for_one_replica_on_the_v2_runner(write):
    folder = write()
    ranges = decide(folder).args.speculative_config[BY_LOAD]
    assert [k for _, _, k in ranges] == [3, 1, 0]
    assert BY_LOAD not in decide(folder, runner="V1").args.speculative_config
    assert BY_LOAD not in decide(folder, "--data-parallel-size", "2").args.speculative_config
    assert BY_LOAD not in decide(folder, "--max-num-seqs", "8").args.speculative_config


def test_the_kernel_goes_where_there_is_a_step_to_advance(write):
    folder = write()
    with mock.patch.object(current_platform, "is_cuda_alike", return_value=True):
        assert decide(folder).plugins["mtp"]["step_advance"]
        assert not decide(folder, "--mtp", "1").plugins["mtp"]["step_advance"]
        assert not decide(folder, "--kernels", "off").plugins["mtp"]["step_advance"]
        assert not decide(folder, runner="V1").plugins["mtp"]["step_advance"]


def test_the_drafter_never_falls_back_to_the_targets_config():
    config = mock.Mock(speculative_config=mock.Mock(draft_model_config=None))
    with pytest.raises(ValueError, match="the draft's own config"):
        speculator.Speculator(config, torch.device("cpu"))
