"""A small task with answers that can be checked: sums in two steps."""

import random
import re

from localspec.data.messages import as_messages
from localspec.measure.prompts import Prompt

_ADVICE = "Work it out in two short steps, and end with the number."


def question(number: int) -> tuple[Prompt, int]:
    rng = random.Random(number)
    many = rng.randint(30, 89)
    some = rng.randint(11, 29)
    few = rng.randint(3, 9)
    text, answer = (
        (
            f"A shelf holds {many} books. {some} are added and {few} are taken away. How many are left?",
            many + some - few,
        ),
        (f"There are {few} boxes of {some} pens each, and {many} loose pens. How many pens in all?", few * some + many),
        (f"A bus has {many} riders. {some} get off and {few} get on. How many are on the bus now?", many - some + few),
    )[number % 3]
    return Prompt("sums", as_messages(f"{text} {_ADVICE}")), answer


def is_right(reply: str, answer: int) -> bool:
    return re.findall(r"\d+", reply)[-1:] == [str(answer)]
