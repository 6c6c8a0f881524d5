"""What the commands print for programs, and the tokens that a seed gives."""

import json

import numpy as np

from localspec.data.request import Settings
from localspec.speculation.sampling import Sampler
from tests.compatibility.routes import fields_of
from tests.support.processes import localspec

SAMPLINGS = (
    {},
    {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0},
    {"top_k": 5, "top_p": 0.7, "repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
)


def json_facts(target, draft):
    model = [target, "--draft", draft, "--gpu-layers", 0]
    short = [*model, "--max-tokens", 12]
    commands = {
        "chat": ["chat", *short, "-p", "hi"],
        "doctor": ["doctor", *model],
        "list": ["list"],
        "list --catalog": ["list", "--catalog"],
        "pair, ranking": ["pair", target],
        "pair": ["pair", *short],
        "bench": ["bench", *short, "--seconds", 0],
        "audit": ["audit", *short, "--samples", 20],
    }
    facts = set()
    for name, arguments in commands.items():
        document = json.loads(localspec(*arguments, "--json").stdout)
        # Types, and what lists hold, vary with the machine and with what the planner drafted.
        fields = [field for field in fields_of(document) if ": " not in field and "[]" not in field[2:]]
        facts |= {f"{name} --json gives {field}" for field in fields}
    return facts


def sampling_facts():
    facts = set()
    rows = np.sin(np.arange(12 * 300, dtype=np.float64) ** 2).reshape(12, 300).round(2).astype(np.float32) * 4
    for sampling in SAMPLINGS:
        for seed, choice in (0, 0), (7, 0), (7, 1), (2**64 - 1, 0):
            sampler = Sampler(Settings(seed=seed, **sampling), [1, 2], choice=choice)
            tokens = []
            for logits in rows:
                tokens.append(sampler.sample(sampler.distribution(sampler.adjusted(logits))))
                sampler.commit(tokens[-1])
            facts.add(f"seed {seed}, choice {choice} with {sampling} samples {tokens}")
    return facts
