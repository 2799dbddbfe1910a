import argparse
from typing import Any, get_args

from vllm.config.speculative import MTPModelTypes
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler

from galley.server.core.errors import StartupError
from galley.server.engine.base.feature import Feature, Options
from galley.server.engine.base.launch import Launch
from galley.server.engine.base.patching import patch, wrap
from galley.server.engine.base.speculation import v2_runner
from galley.server.engine.features.mtp import conflicts, counts, draft, schedule
from galley.server.engine.features.mtp.draft import Draft, NoDraft
from galley.server.engine.features.mtp.monitor import AcceptanceMonitor

_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


class Mtp(Feature):
    def configure(self, launch: Launch) -> None:
        asked, recipes, config = launch.settings.mtp, launch.recipe.mtp, _operators_config(launch)
        flag = f"--mtp {asked}" if config is None else "MTP, which --speculative-config asks for,"
        if config is not None and asked != "auto":
            raise StartupError(
                f"--mtp {asked} and --speculative-config both say how to draft. Give only one."
            )
        try:
            if config is not None:
                _use_operators_config(launch, config)
            elif asked == "off":
                launch.note("mtp", "off", flag)
            elif asked != "auto":
                _use_our_config(launch, asked, flag)
            elif recipes is None:
                launch.note("mtp", "off", "the recipe names no MTP")
            else:
                _use_our_config(launch, recipes.tokens, "the recipe names MTP")
        except NoDraft as reason:
            if config is not None or asked != "auto":
                raise StartupError(
                    f"{flag} cannot be used with {launch.args.model}: {reason}. "
                    "Fix that, or leave the flag out to serve without MTP."
                ) from None
            launch.note("mtp", "off", str(reason))

    def check_config(self, launch: Launch, config: Any) -> None:
        if launch.plugins.get(self.name, {}).get("step_advance") and not config.use_v2_model_runner:
            raise StartupError(
                "These flags put vLLM on its V1 runner, but MTP was set up for V2. "
                "Set VLLM_USE_V2_MODEL_RUNNER=0, or start with --mtp off."
            )

    def install(self, options: Options) -> None:
        wrap(Scheduler, "update_from_output", counts.add_counts)
        # It refuses `min_p` and `logit_bias`, which both runners apply: see v1.py.
        patch(SamplingParams, "_validate_spec_decode", lambda *_: None)

    def install_worker(self, options: Options) -> None:
        from . import length, v1

        v1.install()
        length.install()
        if options["step_advance"]:
            from . import speculator

            speculator.install()

    def report(self, worker: Any, options: Options) -> dict[str, Any]:
        from . import v1

        if not worker.vllm_config.use_v2_model_runner:
            v1.check(worker.model_runner)
        if not options["step_advance"]:
            return {}
        from . import speculator

        return speculator.report(worker.model_runner)

    def expected_calls(self, worker: Any) -> list[Any]:
        return [counts.add_counts]


def _operators_config(launch: Launch) -> dict[str, Any] | None:
    """--speculative-config, with vLLM's --spec-* shorthands folded in."""
    args: argparse.Namespace = launch.args
    short = {flag: key for flag, key in _SHORTHANDS.items() if getattr(args, flag) is not None}
    if args.speculative_config is None and not short:
        return None
    if not isinstance(args.speculative_config or {}, dict):
        raise StartupError('--speculative-config takes a JSON object, such as {"method": "mtp"}.')
    config = {k.replace("-", "_"): v for k, v in (args.speculative_config or {}).items()}
    for flag, key in short.items():
        if key in config:
            name = flag.replace("_", "-")
            raise StartupError(f"--{name} and --speculative-config both set {key}. Give only one.")
        config[key] = getattr(args, flag)
        patch(args, flag, None)
    return config


def _use_operators_config(launch: Launch, config: dict[str, Any]) -> None:
    """The operator's config is checked and completed, and gets no schedule of ours."""
    origin = "--speculative-config"
    method, model = config.get("method"), config.get("model")
    is_mtp = method in get_args(MTPModelTypes)
    if model not in (None, launch.args.model) or not (is_mtp or method is None):
        # vLLM checks a draft that is not in this checkpoint.
        launch.set("speculative_config", config, origin)
        _support_drafts(launch)
        if is_mtp:
            launch.stat_loggers.append(AcceptanceMonitor)
            launch.note("mtp", config.get("num_speculative_tokens", "on"), f"drafts by {model}")
        else:
            launch.note("mtp", "off", f"{origin} names another draft: {method or model}")
        return
    k = config.get("num_speculative_tokens", launch.recipe.mtp.tokens if launch.recipe.mtp else 1)
    if type(k) is not int or k < 1:
        raise StartupError(
            f"num_speculative_tokens in {origin} must be a positive integer, not {k!r}."
        )
    found = _find_draft(launch, k)
    _enable(launch, found, {**config, "method": "mtp", "num_speculative_tokens": k}, origin)


def _use_our_config(launch: Launch, k: int, origin: str) -> None:
    args = launch.args
    for conflict in conflicts.with_our_config(launch, k):
        raise NoDraft(conflict)
    found = _find_draft(launch, k)
    config: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": k}
    # Replicas must agree on k, V1 would give up its full graphs, and a draft of several layers
    # always runs them all.
    if v2_runner() and args.data_parallel_size == 1 and min(found.layers, k) == 1:
        # A recurrent state is kept in another form while drafting, so there k stays above 0.
        ranges = schedule.by_batch_size(k, args.max_num_seqs, may_stop=not found.recurrent)
        if ranges:
            config["num_speculative_tokens_per_batch_size"] = ranges
            origin += f"; k is {schedule.in_words(ranges)}"
    _enable(launch, found, config, origin)


def _find_draft(launch: Launch, k: int) -> Draft:
    found = draft.describe(launch, k)
    for conflict in conflicts.with_any_mtp(launch, found):
        raise NoDraft(conflict)
    if launch.args.load_format != "dummy":
        draft.check_tensors(launch.checkpoint, found)
    return found


def _enable(launch: Launch, found: Draft, config: dict[str, Any], origin: str) -> None:
    args, k = launch.args, config["num_speculative_tokens"]
    # By default vLLM would take the draft from the repository's main branch.
    for name in ("revision", "code_revision"):
        if getattr(args, name):
            config.setdefault(name, getattr(args, name))
    launch.set("speculative_config", config, origin)
    launch.note("mtp", k, origin)
    launch.stat_loggers.append(AcceptanceMonitor)
    # With k = 1 there is no step to advance, and context parallelism lays out slots differently.
    sharded = args.decode_context_parallel_size * args.prefill_context_parallel_size > 1
    steps = k > 1 and found.layers == 1 and not sharded
    on_gpu = v2_runner() and current_platform.is_cuda_alike()
    _support_drafts(launch, step_advance=steps and on_gpu and launch.settings.kernels)


def _support_drafts(launch: Launch, *, step_advance: bool = False) -> None:
    """For MTP and for any other kind of speculation."""
    launch.default("per_request_spec_decode_metrics", "summary", "draft counts in usage")
    launch.enable("mtp", step_advance=step_advance)
