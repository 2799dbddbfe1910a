"""What start-up decides and refuses for the family, before any weights load."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import CompilationConfig, CUDAGraphMode

from galley.recipes import Checkpoint, apply, resolve
from galley.server.core.errors import StartupError
from galley.server.core.settings import Settings
from galley.server.engine.base.launch import Launch
from galley.server.engine.features.deepseek_ocr import feature
from galley.server.engine.features.deepseek_ocr.feature import DeepseekOcrModes
from galley.server.engine.features.image_limit.feature import ImageLimit
from support import shapes

UNSET = dict.fromkeys(("limit_mm_per_prompt", "mm_processor_kwargs", "media_io_kwargs"))


@pytest.fixture
def configure(tmp_path):
    def configured(shape="deepseek-ocr", recipe=None, **flags):
        checkpoint = Checkpoint.open(shapes.write(shape, tmp_path, vocab_size=512))
        if recipe is not None:
            (tmp_path / "recipe.yaml").write_text(recipe)
            recipe = str(tmp_path / "recipe.yaml")
        args = SimpleNamespace(**UNSET | {"tensor_parallel_size": 1} | flags)
        args.compilation_config, args.cudagraph_capture_sizes = CompilationConfig(), None
        launch = Launch(args, frozenset(flags), Settings(), checkpoint, resolve(checkpoint, recipe))
        ImageLimit().configure(launch)
        DeepseekOcrModes().configure(launch)
        return launch

    return configured


@pytest.mark.parametrize(
    ("shape", "architecture", "crops", "limit"),
    [
        ("deepseek-ocr", "DeepseekOCRForCausalLM", 6, 9),
        ("deepseek-ocr-2", "DeepseekOCR2ForCausalLM", 6, 6),
        ("unlimited-ocr", "UnlimitedOCRForCausalLM", 32, 32),
    ],
)
def test_each_model_gets_its_own_values(configure, shape, architecture, crops, limit):
    launch = configure(shape)
    assert launch.plugins["deepseek_ocr"] == {
        "architecture": architecture,
        "image_mode": "gundam",
        "max_crops": crops,
        "crop_limit": limit,
        "kernels": True,
    }
    assert launch.args.limit_mm_per_prompt == {"image": {"count": 8}}


def test_other_models_are_left_alone(configure):
    launch = configure("llama", tensor_parallel_size=3)
    assert (launch.plugins, launch.args.limit_mm_per_prompt) == ({}, None)


def test_the_operators_flags_become_the_requests_defaults(configure):
    defaults = {"image_mode": "base", "max_crops": 4}
    launch = configure(mm_processor_kwargs=defaults, limit_mm_per_prompt={"image": 2})
    assert apply(launch.recipe, {}, images=1).values["mm_processor_kwargs"] == defaults
    assert launch.recipe.ocr.max_images == 2


def test_two_workers_can_share_the_model(configure):
    assert "deepseek_ocr" in configure(tensor_parallel_size=2).plugins


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"tensor_parallel_size": 4}, "does not divide the model's 10 attention heads. Use 1 or 2"),
        ({"tensor_parallel_size": 5}, "does not divide the model's 6848 MLP columns"),
        ({"mm_processor_kwargs": {"base_size": 512}}, "only image_mode and max_crops"),
        ({"mm_processor_kwargs": {"image_mode": "huge"}}, "tiny"),
        ({"mm_processor_kwargs": {"max_crops": 10}}, "9"),
        ({"shape": "deepseek-ocr-2", "mm_processor_kwargs": {"image_mode": "tiny"}}, "mode"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, "RGB on white"),
        ({"shape": "llama", "recipe": "plugins: [deepseek_ocr]"}, "this model is LlamaForCausalLM"),
    ],
)
def test_what_cannot_run_stops_the_start(configure, given, complaint):
    with pytest.raises(StartupError, match=complaint):
        configure(**given)


def test_a_recipe_cannot_offer_a_mode_that_the_encoder_lacks(configure):
    with pytest.raises(StartupError, match=r"mode tiny.*has only gundam"):
        configure("deepseek-ocr-2", "ocr: {modes: [gundam, tiny], default_mode: gundam}")


def test_vllms_encoder_graphs_are_refused(configure):
    config = SimpleNamespace(compilation_config=SimpleNamespace(cudagraph_mm_encoder=True))
    with pytest.raises(StartupError, match="only one resolution mode"):
        DeepseekOcrModes().check_config(configure(), config)


def test_a_worker_that_runs_vllms_model_fails_the_start():
    with pytest.raises(RuntimeError, match="knows no resolution modes"):
        DeepseekOcrModes().report(SimpleNamespace(get_model=object), {})


@pytest.mark.parametrize(
    ("capability", "flags", "whole"),
    [(90, {}, True), (80, {}, False), (90, {"enforce_eager": True}, False)],
)
def test_whole_steps_are_captured_on_hopper_unless_flags_say_otherwise(
    configure, capability, flags, whole
):
    with mock.patch.object(feature, "current_platform") as platform:
        platform.is_device_capability = lambda wanted: wanted == capability
        args = configure(**flags).args
    assert (args.cudagraph_capture_sizes is not None) == whole
    assert (args.compilation_config.cudagraph_mode == CUDAGraphMode.FULL) == whole
