"""Streams long replies to the chat page at a fixed rate, and prints how far behind it falls, as a Markdown table.

It needs Chromium and the dev extra. Run it with the checkout's Python: .venv/bin/python scripts/time_page.py
"""

import argparse
import asyncio
import itertools
import random
import re
import statistics
import sys
import time
from bisect import bisect_left
from collections.abc import AsyncIterator
from pathlib import Path

from playwright.sync_api import Browser

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.page.stand_in import CHROMIUM, StandIn, chromium, running

SENTENCE = "The **cache** keeps each `token` that the model has read, so the next turn starts sooner. "
CODE = 'def area(width, height):\n    """In square metres."""\n    return round(width * height / 10_000, 2)\n\n'
ITEM = "- A *short* item, with a [link](https://example.org) in it\n"
HEAD = "| Name | Size | Note |\n|---|--:|---|\n"
ROW = "| `small` | 135 | Fits in **any** laptop |\n"
MIXED = f"## Part\n\n{SENTENCE * 3}It takes $n^2$ steps.\n\n```python\n{CODE * 2}```\n\n{ITEM * 4}\n{HEAD}{ROW * 3}\n"
# Each is an opening, and what then repeats. One long block is the worst case, since the last block is rendered again.
SHAPES = {
    "mixed": ("", MIXED),
    "paragraph": ("", SENTENCE),
    "code": ("```python\n", CODE),
    "list": ("", ITEM),
    "table": (HEAD, ROW),
}
# The count under a reply is written together with its text. A message posted in a frame arrives once that is drawn.
RECORD_FRAMES = """() => {
    window.drawn = [];
    const {port1, port2} = new MessageChannel();
    port1.onmessage = () => {
        const figures = document.querySelector(".figures")?.textContent ?? "";
        drawn.push([Date.now() / 1000, parseInt(figures.replaceAll(",", "")) || 0]);
    };
    requestAnimationFrame(function frame() {
        port2.postMessage(null);
        requestAnimationFrame(frame);
    });
}"""
AWAIT_END = """async () => {
    while (!document.querySelector(".reply[aria-busy=false]")) await new Promise(go => setTimeout(go, 200));
    for (const frames = drawn.length; drawn.length < frames + 2;) await new Promise(requestAnimationFrame);
    return drawn;
}"""


class Paced(StandIn):
    def __init__(self, shape: str, count: int, rate: float) -> None:
        super().__init__()
        opening, repeated = (re.findall(r" ?\w+|\s+|[^\w\s]+", text) for text in SHAPES[shape])
        tokens = itertools.islice(itertools.chain(opening, itertools.cycle(repeated)), count)
        rng = random.Random(0)
        self.script = [(rng.choice(["target", "draft", "lookup"]), token) for token in tokens]
        self.due: list[float] = []
        self._rate = rate

    async def steps(self) -> AsyncIterator[tuple[str, str]]:
        start = time.time()
        self.due = [start + index / self._rate for index in range(len(self.script))]
        for due, step in zip(self.due, self.script, strict=True):
            await asyncio.sleep(due - time.time())
            yield step


def measure(browser: Browser, shape: str, count: int, rate: float) -> str:
    with running(Paced(shape, count, rate)) as server, browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        page.evaluate(RECORD_FRAMES)
        page.locator("#message").fill("Go on.")
        page.keyboard.press("Enter")
        frames = page.evaluate(AWAIT_END)
    times = [at for at, _ in frames if at >= server.due[0]]
    counts = [shown for at, shown in frames if at >= server.due[0]]
    if counts[-1] != count:
        sys.exit(f"The page showed {counts[-1]} of {count} tokens.")
    delays = [times[bisect_left(counts, index + 1)] - due for index, due in enumerate(server.due)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    cells = statistics.median(delays), statistics.median(delays[-count // 10 :]), max(delays), max(gaps)
    return f"| {shape} | {' | '.join(f'{1000 * seconds:.0f} ms' for seconds in cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="Repeatable. Default: all.")
    parser.add_argument("--tokens", type=int, default=5000)
    parser.add_argument("--rate", type=float, default=200, help="Tokens a second.")
    arguments = parser.parse_args()
    if not CHROMIUM:
        sys.exit("Chromium was not found. Install it, or put it on PATH.")
    print(
        "| Reply | Median delay | The same, in the last tenth | Longest delay | Longest frame |\n|---|--:|--:|--:|--:|"
    )
    with chromium() as browser:
        for shape in arguments.shape or SHAPES:
            print(measure(browser, shape, arguments.tokens, arguments.rate), flush=True)


if __name__ == "__main__":
    main()
