"""`localspec`, but the draft model fails to run for as long as the file that STRESS_DRAFT_FAILS names exists."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock


def _make_the_draft_model_fail(switch: Path) -> None:
    from localspec.backend.context import Context
    from localspec.backend.native import llama

    forward = Context.forward

    def failing(context: Context, chunks: Sequence[Any]) -> Any:
        if context.takes_drafts or not switch.exists():
            return forward(context, chunks)
        with mock.patch.object(llama, "llama_decode", lambda *_: -2):
            return forward(context, chunks)

    Context.forward = failing


if __name__ == "__mp_main__":  # multiprocessing imports this file again in the engine process
    _make_the_draft_model_fail(Path(os.environ["STRESS_DRAFT_FAILS"]))
elif __name__ == "__main__":
    from localspec.cli.main import main

    main()
