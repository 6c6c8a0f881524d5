"""Decides when a pass of a draft model is worth its time."""

from localspec.speculation.drafter import Tip

# With a forced length, a rival that is this likely is taken without asking the model.
_SURE_ENOUGH = 0.75
# A probe does not displace a rival that is likelier than this.
_WEAK_RIVAL = 0.25
# A reply is expected to go on for this many tokens, and as many again as it has had.
_LIKELY_REST = 64
# A rate is taken as if this many tokens with no gain had come first.
_DOUBTFUL_TOKENS = 8


class Gate:
    """One request's. The draft model skips its prefill until the expected saving exceeds the prefill's cost.

    The saving is what the skipped passes would have brought, carried forward over the reply's likely rest.
    """

    def __init__(self) -> None:
        self._missed_seconds = 0.0
        self._first_remaining = 0

    def admit(self, tip: Tip, uncached: int, sharers: int, passes: float = 1) -> bool:
        """Decides on a pass that first prefills `uncached` tokens, and that `sharers` tips may share.

        A token may take more `passes` than one, or a share of one.
        """
        request = tip.request
        planner = request.planner
        rival_probability = planner.acceptance(tip.rival) if tip.rival else 0
        if request.settings.draft_tokens != "auto":
            return rival_probability < _SURE_ENOUGH
        assert planner.model
        # So long a draft would outrun a recurrent model's snapshots, and a rejection would cost a second pass.
        if 1 < planner.target.replays_from <= len(tip.path) + 1:
            return False
        context = len(request.tokens)
        pass_seconds = passes * planner.model.seconds(sharers, context) / sharers
        saving = planner.model_saving(tip.path_probability, tip.width, context, rival_probability) - pass_seconds
        prefill_seconds = 0.0
        if uncached > 1:
            prefill_seconds = planner.model.seconds(uncached, context - uncached // 2) - planner.model.seconds(
                1, context
            )
        if saving > 0:
            self._missed_seconds += saving
            self._first_remaining = self._first_remaining or request.remaining
            if self._expected_saving(request.remaining) >= prefill_seconds:
                return True
        is_idle = tip.path_probability == 1 and tip.width <= 2 and rival_probability < _WEAK_RIVAL
        if is_idle and planner.can_probe(prefill_seconds + pass_seconds):
            planner.note_probe()
            return True
        return False

    def note_caught_up(self) -> None:
        self._missed_seconds = 0
        self._first_remaining = 0

    def _expected_saving(self, remaining: int) -> float:
        generated = self._first_remaining - remaining
        return self._missed_seconds / (generated + _DOUBTFUL_TOKENS) * min(remaining, _LIKELY_REST + generated)
