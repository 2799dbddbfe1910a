"""From flags, checkpoint and recipe to vLLM's config. Nothing here loads weights."""

import argparse
import json
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.cli_args import propagate_flash_late_interaction
from vllm.logger import configure_logging_from_args
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext

from galley.recipes import Checkpoint, Recipe, resolve, secrets
from galley.recipes.errors import did_you_mean
from galley.recipes.layers import DETECTED
from galley.server.core import attempt
from galley.server.core.errors import StartupError
from galley.server.core.settings import Settings
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import patch
from galley.server.engine.features import plugin
from galley.server.engine.features.registry import FEATURES
from galley.server.engine.startup import architectures, arguments, context, sharing, sources
from galley.server.engine.startup.detection import detect

logger = logging.getLogger(__name__)

CONTEXT = UsageContext.OPENAI_API_SERVER
WORKER_EXTENSION = "galley.server.engine.features.worker.WorkerExtension"


def make_launch(words: list[str], ours: argparse.ArgumentParser, settings: Settings) -> Launch:
    args: argparse.Namespace
    args, given = arguments.parse(words, ours, settings.greedy_flag)
    secrets.remember(vars(args))
    configure_logging_from_args(args)
    if not plugin.loaded:
        raise StartupError(
            "vLLM did not load Galley's plugin. If VLLM_PLUGINS is set, add `galley` to it; "
            "otherwise install galley-serve with pip or uv, so that vLLM finds its entry point."
        )
    if isinstance(args.hf_token, str):
        os.environ["HF_TOKEN"] = args.hf_token
    checkpoint = sources.open_checkpoint(args)
    recipe = _recipe(args, checkpoint, settings)
    launch = Launch(args, given, settings, checkpoint, recipe)
    _apply_recipe(launch)
    arguments.check_variables()
    patch(args, "worker_extension_cls", WORKER_EXTENSION)
    # The guards fetch media and hand vLLM data: URIs. An empty list would allow it every host.
    patch(args, "allowed_media_domains", ["none.invalid"])
    context.fit_by_default(launch)
    _configure(launch, for_any_model=True)
    plugin.publish(launch.plugins)  # One may bring the model's class.
    model_config = architectures.model_config(launch)
    if settings.behind_front:
        sharing.take_share(launch, model_config)
    if model_config.runner_type == "pooling":
        return _for_pooling(launch)
    launch.model_config = model_config
    _configure(launch, for_any_model=False)
    launch.model_config = None  # With a checkpoint's own code in it, it cannot be unpickled.
    enter(launch)
    _settle_parsers(launch, model_config)
    recipe = launch.recipe
    if not args.tool_call_parser or (recipe.tool_template and args.tool_call_parser == "hermes"):
        reason = "the model was not trained on this tool format, so a grammar holds the arguments"
        launch.default("tool_strict_level", "parameter", reason)
        reason = "a model that is shown the format would write a call as text"
        launch.default("exclude_tools_when_tool_choice_none", True, reason)
    return launch


def _configure(launch: Launch, *, for_any_model: bool) -> None:
    for feature in FEATURES:
        if feature.for_any_model == for_any_model:
            feature.configure(launch)


def _for_pooling(launch: Launch) -> Launch:
    """An embedding model may share a chat model's architecture, and so match its recipe."""
    launch.pools, recipe = True, launch.recipe
    if launch.settings.recipe is None:
        for name in recipe.engine.keys() - launch.given:
            key = f"engine.{name}"
            launch.decisions.setdefault(key, (recipe.engine[name], recipe.origin(key)))
        off = replace(launch.settings, recipe="none")
        launch.recipe = _recipe(launch.args, launch.checkpoint, off)
    enter(launch)
    return launch


def enter(launch: Launch) -> None:
    """Install the launch's features and parser plugins in this process."""
    args = launch.args
    _remember_secrets(launch)
    configure_logging_from_args(args)
    plugin.publish(launch.plugins)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)


def make_config(launch: Launch, *, frontend: int = 0, frontends: int = 1) -> Any:
    if frontends > 1 and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        raise StartupError(
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING would load an adapter into one frontend alone. "
            "Unset it, or leave out --api-server-count."
        )
    # Every node builds the same config, so a failure up to here has the same effect on all of them.
    attempt.set_optional(launch.chosen_drafting)
    engine_args: AsyncEngineArgs = AsyncEngineArgs.from_cli_args(launch.args)
    patch(engine_args, "_api_process_count", frontends)
    patch(engine_args, "_api_process_rank", frontend)
    propagate_flash_late_interaction(launch.args, engine_args)
    config = engine_args.create_engine_config(CONTEXT, headless=launch.settings.headless)
    for feature in FEATURES:
        if feature.for_any_model or not launch.pools:
            feature.check_config(launch, config)
    if launch.chosen_drafting and (launch.settings.headless or _has_partners(config)):
        attempt.set_optional(launch.chosen_drafting, shared=True)
    return config


def _has_partners(config: Any) -> bool:
    """Whether an engine that was started elsewhere must draft as this one does."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    elsewhere = parallel.data_parallel_size_local < parallel.data_parallel_size
    if parallel.nnodes > 1 or (elsewhere and parallel.data_parallel_backend != "ray"):
        return True
    # A prefill server hands over the draft's cache too.
    return bool(transfer and (transfer.kv_role != "kv_both" or "Nixl" in repr(transfer)))


def _recipe(args: argparse.Namespace, checkpoint: Checkpoint, settings: Settings) -> Recipe:
    generation = None
    if args.generation_config == "vllm":
        generation = {}
    elif args.generation_config != "auto":
        generation = json.loads(Path(args.generation_config, "generation_config.json").read_bytes())
    recipe = resolve(
        checkpoint,
        settings.recipe,
        generation_config=generation,
        chat_template=load_chat_template(args.chat_template),
        tokenizer_mode=None if args.tokenizer_mode == "auto" else args.tokenizer_mode,
        tool_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser or args.structured_outputs_config.reasoning_parser,
    )
    if overrides := args.override_generation_config:
        recipe = recipe.with_operator_defaults(overrides, "--override-generation-config")
    if kwargs := args.default_chat_template_kwargs:
        values = {"chat_template_kwargs": kwargs}
        recipe = recipe.with_operator_defaults(values, "--default-chat-template-kwargs")
    return recipe


def _apply_recipe(launch: Launch) -> None:
    recipe, args = launch.recipe, launch.args
    flags = AsyncEngineArgs.__dataclass_fields__.keys() | arguments.HONOURED
    known = (vars(args).keys() & flags) - arguments.REASONS.keys()
    for name, value in recipe.engine.items():
        if name not in known:
            hint = did_you_mean(name, known) or "See `galley serve --help=all`."
            raise recipe.error(f"engine.{name}", f"`{name}` is not an engine flag. {hint}")
        if name in launch.given:
            launch.decisions[f"engine.{name}"] = (getattr(args, name), "flag")
        elif name == "enable_flashinfer_autotune" and "kernel_config" in launch.given:
            # vLLM refuses this setting in both places.
            launch.decisions[f"engine.{name}"] = (getattr(args.kernel_config, name), "flag")
        else:
            try:
                setattr(args, name, arguments.convert(name, value))
            except StartupError as error:
                raise recipe.error(f"engine.{name}", str(error)) from None
    for name in attempt.use_environment(recipe.environment):
        launch.decisions[f"environment.{name}"] = (secrets.HIDDEN, "environment")
    _remember_secrets(launch)


def _remember_secrets(launch: Launch) -> None:
    variables = {name: os.environ.get(name) for name in launch.recipe.environment}
    secrets.remember([vars(launch.args), {"environment": variables}, os.environ])


def _settle_parsers(launch: Launch, model_config: Any) -> None:
    args: argparse.Namespace = launch.args
    launch.recipe = detect(launch.recipe, cached_tokenizer_from_config(model_config))
    patch(args, "tool_call_parser", launch.recipe.tool_parser)
    for owner in (args, args.structured_outputs_config):
        owner.reasoning_parser = launch.recipe.reasoning_parser or ""
    for key in ("tool_parser", "reasoning_parser"):
        if (entry := launch.recipe.entries.get(key)) and entry.origin == DETECTED:
            level = logging.INFO if entry.value else logging.WARNING
            logger.log(level, "%s: %s (detected: %s)", key, entry.value or "none", entry.source)
