"""The planner, in simulation: time is counted from cost curves, never from a clock."""

import numpy as np
import pytest

from localspec.api import timing
from localspec.speculation import costs
from localspec.speculation.planner import Planner
from tests.support.contexts import open_context
from tests.support.fakes import Client, FakeBackend, fake_engine
from tests.support.tiny_models import write_model

LUCK = np.random.default_rng(0).random(10_000)
CURVES = {
    "cpu": (costs.OUR_KERNELS, lambda width: max(1 + 0.02 * width, 0.25 + 0.24 * width)),
    "stock cpu": (costs.STOCK_CPU, lambda width: 0.55 + 0.45 * width),
    "gpu": (costs.GPU, lambda width: 1 + 0.02 * (width - 1)),
    "experts": (costs.OUR_KERNELS, lambda width: 0.3 + 5.6 * (1 - 0.875**width)),
}


class Simulation:
    """A target that writes token 0, and a draft model that is right with probability `agreement(position)`."""

    def __init__(self, curve, draft_share, agreement, change=0, prompt=1):
        """`change` is what a batch costs on top, as a share of one token, if the last one had another width."""
        self.now = 0.0
        self.change = change
        self.prompt = prompt
        self.slopes, self.cost = CURVES[curve]
        self.draft_share = draft_share
        self.agreement = agreement

    def backend(self, logits_of, share):
        backend = FakeBackend(logits_of, context_size=10_000, batch_size=64)
        forward = backend.forward
        jitter = np.random.default_rng(0)

        def timed(chunks):
            width = chunks[0].width
            is_a_change = not backend.batches or backend.batches[-1][0].width != width
            self.now += share * (self.cost(width) + self.change * is_a_change) * jitter.uniform(0.95, 1.05)
            return forward(chunks)

        backend.forward = timed
        return backend

    def draft_logits(self, cache):
        is_right = LUCK[len(cache)] < self.agreement(len(cache))
        return np.eye(8, dtype=np.float32)[0 if is_right else 1] * 3

    def seconds(self, forced, tokens=1500, planner=None):
        self.target = target = self.backend(lambda _: np.eye(8, dtype=np.float32)[0], 1)
        self.draft = self.backend(self.draft_logits, self.draft_share)
        planner = planner or self.new_planner()
        client = Client(fake_engine(target, self.draft, lookup=False, planner=planner, clock=lambda: self.now))
        self.now = 0
        length = "auto" if forced is None else forced
        request = client.submit("a" * self.prompt, temperature=0, max_tokens=tokens, draft_tokens=length)
        while not client.events[request]:
            client.step()
        self.prefilled_before_the_first_token = sum(self.draft.widths)
        client.finish()
        return self.now

    def new_planner(self):
        return Planner(costs.CostCurve(1, self.slopes), costs.CostCurve(self.draft_share, self.slopes))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("agreement", [0.4, 0.7, 0.9])
def test_it_is_close_to_the_best_fixed_length(curve, agreement):
    simulation = Simulation(curve, 0.08, lambda _: agreement)
    best = min(simulation.seconds(length) for length in (0, 1, 2, 3, 4, 6, 9, 14))
    assert simulation.seconds(None) < 1.08 * best


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("draft_share", "agreement"), [(0.1, 0), (1, 1)], ids=["always wrong", "as slow as target"])
def test_a_useless_draft_costs_next_to_nothing(curve, draft_share, agreement):
    simulation = Simulation(curve, draft_share, lambda _: agreement)
    assert simulation.seconds(None) < simulation.seconds(0) / 0.97


@pytest.mark.parametrize("agreement", [0.5, 0.75, 0.9])
def test_a_frozen_planner_does_not_lose_on_the_dearest_stock_kernels(agreement):
    simulation = Simulation("stock cpu", 0.14, lambda _: agreement)
    simulation.cost = lambda width: 0.32 + 0.68 * width  # Q4_K_M on Zen 4
    curve = costs.CostCurve(1, costs.STOCK_CPU)
    frozen = Planner(curve.frozen(1), curve.frozen(0.135))
    assert simulation.seconds(None, planner=frozen) < simulation.seconds(0) / 0.97


def test_a_draft_that_is_sure_and_wrong_is_soon_distrusted():
    simulation = Simulation("cpu", 0.06, lambda _: 0.2)
    right_or_wrong = simulation.draft_logits
    simulation.draft_logits = lambda cache: 10 * right_or_wrong(cache)
    assert simulation.seconds(None, 200) < simulation.seconds(0, 200) / 0.97


def test_a_model_drafts_no_further_than_snapshots_roll_back():
    simulation = Simulation("gpu", 0.02, lambda _: 1)
    target_costs = costs.CostCurve(1, costs.GPU, replays_from=5)
    simulation.seconds(None, 200, Planner(target_costs, costs.CostCurve(0.02, costs.GPU)))
    assert max(simulation.target.widths) == 5


def test_it_comes_back_when_the_draft_improves():
    simulation = Simulation("gpu", 0.08, lambda position: 0.9 * (position > 400))
    assert simulation.seconds(None) < 0.65 * simulation.seconds(0)


@pytest.mark.parametrize("draft_share", [0.2, 0.3, 0.4, 0.5, 0.6, 1])
def test_a_draft_that_no_one_reply_would_repay_is_still_tried_in_time(draft_share):
    simulation = Simulation("gpu", draft_share, lambda _: 1, prompt=60)
    planner = simulation.new_planner()
    widths = []
    for _ in range(100):
        simulation.seconds(None, 8, planner)
        widths += simulation.draft.widths
    assert widths


def test_it_keeps_to_one_width_where_a_change_is_dear():
    def changes(cost):
        simulation = Simulation("gpu", 0.08, lambda _: 0.7, change=cost)
        best = min(simulation.seconds(length) for length in (2, 3, 4, 6))
        assert simulation.seconds(None) < 1.1 * best
        return np.count_nonzero(np.diff(simulation.target.widths))

    assert changes(0.5) < changes(0) / 3


@pytest.mark.parametrize(("reply", "is_prefilled"), [(8, False), (600, True)])
def test_the_draft_prefills_a_long_prompt_only_if_that_pays_and_never_before_the_first_token(reply, is_prefilled):
    simulation = Simulation("cpu", 0.08, lambda _: 0.9, prompt=1000)
    simulation.seconds(None, reply)
    assert (sum(simulation.draft.widths) > 1000, simulation.prefilled_before_the_first_token) == (is_prefilled, 0)


def test_with_a_forced_length_the_draft_still_prefills_a_batch_a_step():
    simulation = Simulation("cpu", 0.08, lambda _: 1, prompt=300)
    simulation.seconds(3, 14)
    assert simulation.target.widths[5:] == [1, 1, 1, 1, 4, 4, 1]
    assert simulation.draft.widths[:4] == [64] * 4


def test_costs_follow_the_machine_and_shrug_off_a_stall():
    curve = costs.CostCurve(1, costs.OUR_KERNELS)
    true = CURVES["cpu"][1]
    for load in 1, 2:
        for width in [1, 3, 5, 8, 2, 4] * 15:
            curve.observe(width, 100, load * true(width))
        curve.observe(3, 100, 50)
        assert [curve.seconds(width, 100) for width in (1, 3, 8)] == pytest.approx(
            [load * true(width) for width in (1, 3, 8)], rel=0.35
        )


def test_a_frozen_curve_ignores_timings():
    curve = costs.CostCurve(7, costs.GPU).frozen(1)
    curve.observe(4, 0, 9)
    assert curve.seconds(2, 0) == pytest.approx(1 + costs.GPU[0])


def test_a_model_with_experts_starts_from_dearer_batches(tmp_path):
    def cost_of_five(**shape):
        with open_context(write_model(tmp_path / "m.gguf", **shape)) as context:
            return timing.model_costs(context).frozen(1).seconds(5, 0)

    assert cost_of_five(experts=8) > 1.3 * cost_of_five()
