"""vLLM's warnings at a start that the operator can do nothing about. Only --verbose shows them."""

from galley.server.core.vllm_text import vllm_text

WARNINGS = (
    # The CPU build is meant to run without Triton, and no index has the Triton that it names.
    vllm_text("vllm.triton_utils.importing", "doesn't include CPU backend"),
    vllm_text("vllm.platforms.cpu", "triton-cpu is expected"),
    vllm_text("vllm.config.vllm", "Model Runner V2 requires Triton"),
    # Said of every model, with or without such a cache.
    vllm_text("vllm.platforms.cpu", "Reset SSM cache type"),
    # Said of each tensor of a float32 checkpoint, which vLLM itself narrows.
    vllm_text("vllm.model_executor.models.utils", "Attempted to load weight %s with dtype"),
    # torch's own product serves instead.
    vllm_text("vllm.model_executor.layers.utils", "Failed to create oneDNN linear"),
    # Said of the model's own template, and of models that have none.
    vllm_text("vllm.entrypoints.anthropic.serving", "requires system-first ordering"),
    # vLLM's own code makes the call.
    vllm_text("vllm.v1.worker.cpu_worker", "CPU backend doesn't allow to use"),
    # Advice on tuning, which docs/reference/flags.md has.
    vllm_text("vllm.v1.worker.cpu_worker", "is not found in LD_PRELOAD"),
    vllm_text("vllm.v1.worker.cpu_worker", "without Intel OpenMP"),
    # These repeat a setting, which /v1/recipe shows.
    vllm_text("vllm.config.vllm", "Enforce eager set"),
    vllm_text("vllm.config.vllm", "TORCH_COMPILE_DISABLE is set"),
    vllm_text("vllm.config.vllm", "Inductor compilation was disabled"),
    vllm_text("vllm.config.vllm", "max_num_scheduled_tokens is set to"),
    vllm_text("vllm.utils.torch_utils", "is set; leaving Torch threads at"),
    vllm_text("vllm.v1.metrics.loggers", "disabling stats logging"),
    # The recipe decides on the defaults, and Galley refuses a field that would not work.
    vllm_text("vllm.config.model", "Default vLLM sampling parameters have been overridden"),
    vllm_text("vllm.v1.sample.logits_processor", "won't work with speculative decoding"),
    # vLLM has tuned kernels for only some shapes and cards.
    vllm_text("vllm.model_executor.layers.fused_moe.fused_moe", "Using default MoE config"),
    # The warm-up is there to compile these.
    vllm_text("vllm.utils.jit_monitor", "during inference"),
)
