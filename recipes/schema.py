"""The keys of a recipe file. docs/reference/recipes.md explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

VERSION = 1
MIN_NGRAM, MAX_NGRAM, MAX_WINDOW, MAX_WHITELIST = 2, 128, 4096, 64
MAX_PATTERN, MIN_COUNT, MAX_COUNT = 512, 2, 64
MIN_CROPS = 2


def _tuple(value: object) -> object:
    """One word may stand for a list of one, and null for an empty list."""
    if isinstance(value, str):
        return (value,)
    return () if value is None else tuple(value) if isinstance(value, list) else value


def _text(value: object) -> object:
    """An environment variable is text, but people write `X: 1`."""
    return str(int(value)) if isinstance(value, int) else value


Word = Annotated[str, Field(min_length=1)]
Words = Annotated[tuple[Word, ...], BeforeValidator(_tuple)]
Count = Annotated[int, Field(ge=1)]
Side = Annotated[int, Field(ge=64, le=4000)]
Mode = Literal["tiny", "small", "base", "large", "gundam"]


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


class Sampling(Strict):
    """Values for the request fields of the same names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = None
    skip_special_tokens: bool | None = None
    stop: Words | None = None


class Range(Strict):
    min: float | None = None
    max: float | None = None
    clamp: bool = False


class Bounds(Strict):
    temperature: Range | None = None
    top_p: Range | None = None
    top_k: Range | None = None
    min_p: Range | None = None
    repetition_penalty: Range | None = None
    presence_penalty: Range | None = None
    frequency_penalty: Range | None = None
    max_tokens: Range | None = None


class Thinking(Strict):
    """For a model that can be told to think or not."""

    switches: Words = ()  # The template variables that say so; `reasoning_effort` always does.
    default: bool
    enabled: Sampling | None = None
    disabled: Sampling | None = None
    # The maker's own generation config, where it matches neither mode.
    shipped: Sampling | None = None
    # For a template whose switch is not a plain true or false.
    on_kwargs: dict[str, Any] | None = None
    off_kwargs: dict[str, Any] | None = None

    @property
    def can_stop(self) -> bool:
        """Whether a template variable turns thinking off."""
        return bool(self.switches or self.off_kwargs)


class Mtp(Strict):
    tokens: Count


class BlockerSpec(Strict):
    ngram_size: int = Field(ge=MIN_NGRAM, le=MAX_NGRAM)
    window_size: int = Field(ge=MIN_NGRAM, le=MAX_WINDOW)
    multi_image_window_size: int | None = Field(None, ge=MIN_NGRAM, le=MAX_WINDOW)
    whitelist: Annotated[Words, Field(max_length=MAX_WHITELIST)] = ()

    @model_validator(mode="after")
    def _window_holds_an_ngram(self) -> Self:
        if min(self.window_size, self.multi_image_window_size or MAX_WINDOW) < self.ngram_size:
            raise ValueError(f"the window must be at least ngram_size, {self.ngram_size}")
        return self


class Repetition(Strict):
    min_pattern_size: int = Field(1, ge=1, le=MAX_PATTERN)
    max_pattern_size: int = Field(ge=1, le=MAX_PATTERN)
    min_count: int = Field(ge=MIN_COUNT, le=MAX_COUNT)

    @model_validator(mode="after")
    def _sizes_in_order(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size must be at most max_pattern_size")
        return self


class Ocr(Strict):
    prompt: str
    prompt_first: bool = False
    format: Literal[
        "grounding",
        "det",
        "doctags",
        "markdown",
        "olmocr",
        "lighton",
        "dots",
        "chandra",
        "chandra-2",
    ]
    placeholder: Word | None = None
    dpi: int = Field(144, ge=36, le=600)
    longest_side: Side | None = None
    min_side: Side | None = None
    max_pixels: int | None = Field(None, ge=4096, le=16_000_000)
    annotates: bool = False
    modes: Annotated[tuple[Mode, ...], BeforeValidator(_tuple)] = ()
    default_mode: Mode | None = None
    max_crops: int | None = Field(None, ge=MIN_CROPS)
    max_crops_limit: int | None = Field(None, ge=MIN_CROPS)
    max_images: Count = 8
    multi_image_prompt: Word | None = None
    multi_image_mode: Mode | None = None
    multi_image_max_tokens: Count | None = None
    # Request fields for the retry of a page that looped; None for no retry.
    retry: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.modes and self.default_mode is None:
            raise ValueError("modes needs a default_mode")
        for mode in (self.default_mode, self.multi_image_mode):
            if mode and mode not in self.modes:
                raise ValueError(f"{mode} is not among the modes ({', '.join(self.modes)})")
        if (self.max_crops is None) != (self.max_crops_limit is None):
            raise ValueError("max_crops and max_crops_limit go together")
        if (self.max_crops or 0) > (self.max_crops_limit or 0):
            raise ValueError(f"max_crops must be at most max_crops_limit, {self.max_crops_limit}")
        return self


class Settings(Strict):
    """What a recipe, a variant or an operator's file may set. Null removes a setting."""

    engine: dict[str, Any] | None = None
    environment: dict[str, Annotated[str | None, BeforeValidator(_text)]] | None = None
    plugins: Annotated[tuple[Literal["deepseek_ocr", "keypool"], ...], BeforeValidator(_tuple)] = ()
    tool_parser: Word | None = None
    reasoning_parser: Word | None = None
    optional_thought: bool | None = None
    template: Word | None = None
    fallback_template: Word | None = None
    tool_template: Word | None = None
    template_kwargs: dict[str, Any] | None = None
    engine_builds_prompt: bool = False
    defaults: Sampling | None = None
    required: Sampling | None = None
    thinking: Thinking | None = None
    reasoning_efforts: Words = ()
    bounds: Bounds | None = None
    mtp: Mtp | None = None
    blocker: BlockerSpec | None = None
    repetition: Repetition | None = None
    anchored_window: Count | None = None
    ocr: Ocr | None = None


class When(Strict):
    """Facts about a checkpoint's own files. All that are given must hold."""

    config: dict[str, Any] = {}
    config_has: Words = ()
    files: Words = ()
    tokens: Words = ()
    template_has: Words = ()
    template_reads: Words = ()
    prompt_ends_with: Word | None = None
    named: Words = ()  # For a fine-tune that has the files of its base model.


class Variant(Strict):
    """The keys of a variant besides its settings."""

    name: Word
    when: When
    sources: dict[str, Word] = {}


class Header(Strict):
    """The keys of a file besides its settings."""

    version: int = VERSION
    name: Word | None = None
    extends: Word | None = None
    architectures: Words = ()
    sources: dict[str, Word] = {}
    variants: list[dict[str, Any]] = []
