"""The process behind `grammars.py`: reads a grammar a line, answers ok, slow or crashed.

Each trial is a fork, so a crash or a timeout costs no restart.
"""

import contextlib
import importlib
import json
import os
import random
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase
from typing import Any
from unittest.mock import MagicMock

# A quarter of the usual stack, so that what passes here has room in vLLM's threads.
STACK_BYTES = 2 << 20
MEMORY_BYTES = 2 << 30
WORDS = 1024


def import_xgrammar() -> Any:
    """Without torch and transformers, unused here: a second and 50 MB, not ten and 400."""
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    importlib.import_module("tvm_ffi")
    modules["torch"] = modules["transformers"] = MagicMock()
    return importlib.import_module("xgrammar")


def readings(xgrammar: Any, kind: str, spec: Any) -> Iterator[tuple[Any, ...]]:
    """Each way in which vLLM might hand `spec` to xgrammar, as a function and its arguments."""
    grammar = xgrammar.Grammar
    if kind == "json":
        yield grammar.from_json_schema, spec
    elif kind == "regex":
        yield grammar.from_regex, spec
    elif kind == "choice":
        options = (json.dumps(choice, ensure_ascii=False) for choice in spec)
        yield grammar.from_ebnf, "root ::= " + " | ".join(options)
    elif kind == "grammar":
        yield grammar.from_ebnf, spec
        yield grammar.from_lark, spec
    elif "structures" in (tag := json.loads(spec)):
        items = [
            xgrammar.StructuralTagItem(
                begin=item["begin"], schema=json.dumps(item["schema"]), end=item["end"]
            )
            for item in tag["structures"]
        ]
        yield grammar.from_structural_tag, items, tag["triggers"]
    else:
        yield grammar.from_structural_tag, spec


def small_tokenizer(xgrammar: Any) -> Any:
    """Bytes and made-up words. Some grammars cost little but for each token that they must try."""
    choose = random.Random(0)
    words = (
        choose.choice(("", " ")) + "".join(choose.choices(ascii_lowercase, k=choose.randint(2, 9)))
        for _ in range(WORDS)
    )
    vocabulary = [b"</s>", *(bytes([byte]) for byte in range(256)), *map(str.encode, words)]
    return xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[0])


def trial(xgrammar: Any, tokenizer: Any, line: bytes) -> None:
    compiler = xgrammar.GrammarCompiler(tokenizer, max_threads=1, cache_enabled=False)
    with contextlib.suppress(Exception):
        for read, *arguments in readings(xgrammar, *json.loads(line)):
            try:
                compiler.compile_grammar(read(*arguments))
            except Exception as error:
                if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                    os._exit(1)


def verdict(xgrammar: Any, tokenizer: Any, line: bytes, seconds: float) -> bytes:
    if (child := os.fork()) == 0:
        status = 1
        try:
            # xgrammar's warnings quote the client's text.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            os.dup2(2, 1)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(ValueError):  # already lower
                resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            # CPU time, so that a busy machine refuses no more than an idle one.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            threading.stack_size(STACK_BYTES)
            with ThreadPoolExecutor(1) as thread:
                thread.submit(trial, xgrammar, tokenizer, line).result()
            status = 0
        finally:
            os._exit(status)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: b"ok", -signal.SIGPROF: b"slow"}.get(code, b"crashed")


def main() -> None:
    # numpy would start a thread a core, and their buffers would count against MEMORY_BYTES.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    xgrammar = import_xgrammar()
    tokenizer = small_tokenizer(xgrammar)
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin.buffer:
            os.write(1, verdict(xgrammar, tokenizer, line, float(sys.argv[1])) + b"\n")


if __name__ == "__main__":
    main()
