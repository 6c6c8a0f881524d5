"""Measures the wait for the first token after a restart with the disk cache, and after an image beside llama-server.

Each part prints a table, and ends with an error if it misses its target. Run it with the checkout's Python:

  time_prompts.py disk-cache MODEL.gguf
  time_prompts.py images MODEL.gguf MMPROJ.gguf --llama-server PROGRAM
"""

import argparse
import base64
import io
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import PIL.Image
import psutil
from headline import LOCALSPEC, compare, long_prompt

from localspec.backend.devices import default_threads

_MIN_SPEED_UP = 10
_COLOURS = ("red", "green", "blue")


def serving(name: str, *words: object, options: argparse.Namespace) -> Any:
    shared = "--port", "{port}", "--threads", default_threads(), "--ctx-size", 8192, "--model", options.model
    return compare.running(name, shlex.join(map(str, [*words, *shared])), options)


def disk_cache(options: argparse.Namespace) -> bool:
    prompt = long_prompt(options.model, options.prompt_tokens)
    answers = []
    with tempfile.TemporaryDirectory() as os.environ["LOCALSPEC_HOME"]:
        for _ in range(2):
            with serving("localspec", *LOCALSPEC, "serve", "--disk-cache", 10, options=options) as server:
                answers.append(compare.ask(server.url, prompt, options))
                process = psutil.Process(server.process_id)
                for each in [*process.children(recursive=True), process]:
                    each.kill()
    first, second = answers
    is_same = first.text == second.text
    ratio = first.waiting_seconds / second.waiting_seconds
    print("| First time | After a kill | Speed-up | Same text |\n|---|---|---|---|")
    print(f"| {first.waiting_seconds:.1f} s | {second.waiting_seconds:.2f} s | {ratio:.0f}x | {is_same} |")
    return bool(ratio >= _MIN_SPEED_UP and is_same)


def question_about(colour: str) -> list[dict[str, Any]]:
    file = io.BytesIO()
    PIL.Image.new("RGB", (512, 128), colour).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Describe this picture's colour."},
    ]


def images(options: argparse.Namespace) -> bool:
    ours = *LOCALSPEC, "serve", "--mmproj", options.mmproj
    commands = {
        "llama-server": (options.llama_server, "--mmproj", options.mmproj),
        "localspec, plain": (*ours, "--draft-tokens", 0),
        "localspec, 4 draft tokens": (*ours, "--draft-tokens", 4),
    }
    print("| Server | Mean wait for the first token | Names the colour |\n|---|---|---|")
    texts = []
    for name, words in commands.items():
        with serving(name, *words, options=options) as server:
            answers = [compare.ask(server.url, question_about(colour), options) for colour in _COLOURS]
        right = sum(colour in answer.text.lower() for colour, answer in zip(_COLOURS, answers, strict=True))
        wait = sum(answer.waiting_seconds for answer in answers) / len(answers)
        print(f"| {name} | {wait:.1f} s | {right} of {len(answers)} |")
        texts.append([answer.text for answer in answers])
    print(f"\nThe same text with drafts and without: {texts[1] == texts[2]}")
    return right == len(_COLOURS) and texts[1] == texts[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.set_defaults(max_tokens=32, temperature=0)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("disk-cache")
    part.set_defaults(run=disk_cache)
    part.add_argument("model", type=Path)
    part.add_argument("--prompt-tokens", type=int, default=4000)
    part = parts.add_parser("images")
    part.set_defaults(run=images)
    part.add_argument("model", type=Path)
    part.add_argument("mmproj", type=Path)
    part.add_argument("--llama-server", required=True, metavar="PROGRAM")
    options = parser.parse_args()
    if not options.run(options):
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main()
