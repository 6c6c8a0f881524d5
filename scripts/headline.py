"""Builds llama-server for this CPU, fetches three models, races the two, and prints docs/performance.md's table.

The servers answer each prompt in turn, at temperature 0 and with thinking off, and the client times them.
"""

import argparse
import ast
import runpy
import shlex
import statistics
import subprocess
import sys
import urllib.error
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from platforms import tools

from localspec.backend.devices import cpu_name, default_threads
from localspec.backend.vocabulary import vocabulary_of
from localspec.errors import LocalspecError
from localspec.hub.pair import pulled_files
from localspec.install.steps import say
from localspec.system.files import parse_toml

compare = argparse.Namespace(**runpy.run_path(str(Path(__file__).with_name("compare"))))

LOCALSPEC = (sys.executable, "-m", "localspec")
_MODELS = ("smollm2", "ggml-org/SmolLM3-3B-GGUF:Q4_K_M", "bartowski/granite-3.1-1b-a400m-instruct-GGUF:Q4_K_M")
_PROMPTS = parse_toml(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_PRIMED_TOKENS = 32768  # as many as an idle server primes
_ROOM_FOR_A_REPLY = 1024
_MIN_CONTEXT = 2048
_LEFT_OUT = ("BUILD_APP", "BUILD_EXAMPLES", "BUILD_TESTS", "BUILD_UI", "OPENSSL", "USE_PREBUILT_UI")


def built_peer() -> Path:
    """From the llama.cpp that localspec runs on. Packaged builds are slower, and would flatter us."""
    tools.WORK.mkdir(parents=True, exist_ok=True)
    tools.debian()
    options = {f"LLAMA_{name}": "OFF" for name in _LEFT_OUT}
    return (
        tools.cmake(tools.binding_source() / "vendor/llama.cpp", "peer", options, ["llama-server"]) / "bin/llama-server"
    )


def long_prompt(model: Path, tokens: int) -> str:
    """That many tokens of Python's language reference, and a question."""
    with vocabulary_of(model) as vocabulary:
        text = "".join(topics.values())[: 10 * tokens]
        return vocabulary.text_of(vocabulary.tokenize(text, is_prompt=False)[:tokens]) + "\n\nWhat is this text about?"


def edit_prompt(module: str, function: str, old: str, new: str) -> str:
    text = Path(ast.__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
    definition = next(node for node in ast.parse(text).body if getattr(node, "name", "") == function)
    source = ast.get_source_segment(text, definition)
    return f"Change the name `{old}` to `{new}` in this function, and give only the code.\n\n```python\n{source}\n```"


def race(name: str, options: argparse.Namespace) -> list[str]:
    """A row of the table."""
    model, *draft = pulled_files(name) if not Path(name).is_file() else [Path(name)]
    size = max(options.prompt_tokens + _ROOM_FOR_A_REPLY, _MIN_CONTEXT)
    if not draft:
        subprocess.run(
            [*LOCALSPEC, "prime", model, "--draft", "none", "--entries", str(options.primed)],
            stdout=sys.stderr,
            check=True,
        )
    shared = "--port", "{port}", "--threads", options.threads, "--ctx-size", size, "--parallel", 1, "--model", model
    commands = {
        "llama-server": [options.llama_server, *shared],
        "localspec": [*LOCALSPEC, "serve", *shared, "--draft", *(draft or ["none"]), "--prime-after", 0],
    }
    with ExitStack() as stack:
        servers = [
            stack.enter_context(compare.running(each, shlex.join(map(str, words)), options))
            for each, words in commands.items()
        ]

        def answers(kind: str, prompts: Sequence[str]) -> list[list[Any]]:
            say(f"{model.name}: {kind}")
            return [[compare.ask(server.url, prompt, options) for server in servers] for prompt in prompts]

        writing = answers("writing", _PROMPTS["writing"][: options.count])
        edits = answers("edits", [edit_prompt(*edit) for edit in _PROMPTS["edits"][: options.count]])
        options = argparse.Namespace(**{**vars(options), "max_tokens": 1})
        ((their_wait, our_wait),) = answers("a long prompt", [long_prompt(model, options.prompt_tokens)])
    theirs, ours = (compare.speeds(each) for each in zip(*writing, strict=True))
    edit_ratios = [compare.speeds([our])[0] / compare.speeds([their])[0] for their, our in edits]
    waits = their_wait.waiting_seconds, our_wait.waiting_seconds
    return [
        model.stem + (", with its draft" if draft else ""),
        f"{ours[0] / theirs[0]:.1f}x ({ours[0]:.0f} against {theirs[0]:.0f} tokens/s)",
        f"{ours[1] / theirs[1]:.1f}x",
        f"{statistics.median(edit_ratios):.1f}x ({min(edit_ratios):.1f} to {max(edit_ratios):.1f})",
        f"{waits[0] / waits[1]:.1f}x ({waits[1]:.0f} against {waits[0]:.0f} s)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, metavar="MODEL", help="a file, or a name for pull")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="default: build one, which takes about 10 minutes")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--count", type=int, choices=range(1, 13), metavar="N", help="only N prompts of each kind")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--prompt-tokens", type=int, default=4000, help="the long prompt's")
    parser.add_argument("--primed", type=int, default=_PRIMED_TOKENS, help="tokens, for a model with no draft")
    options = parser.parse_args()
    options.temperature = 0
    options.llama_server = options.llama_server or built_peer()
    rows = [race(name, options) for name in options.models]
    print(f"Speed over llama-server on {cpu_name()}, with {options.threads} threads:\n")
    print(
        f"| Model | Writing | Whole requests | Edits: median (range) | A prompt of {options.prompt_tokens:,} tokens |"
    )
    print("|---" * 5 + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    try:
        main()
    except urllib.error.HTTPError as error:
        sys.exit(f"A server refused a prompt: {error.read().decode(errors='replace')}")
    except (LocalspecError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
