"""Verification: from the target's logits over a draft tree to the tokens that a request keeps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from localspec.contracts.backend import ROOT, ChunkResult, HiddenStates, Logits
from localspec.data.events import Event, Source
from localspec.errors import LocalspecError
from localspec.speculation.request_state import RequestState
from localspec.speculation.sampling import Distribution
from localspec.speculation.tree import Candidate, DraftTree


class VerifiedToken(NamedTuple):
    """One committed token, and how it came about. The logits last until the next step."""

    token: int
    depth: int  # its place among the step's tokens
    candidate: Candidate | None  # the likeliest that was drafted for this place
    logits: Logits  # the target's, after penalties, bias and grammar
    distribution: Distribution


@dataclass(slots=True)
class AcceptedPath:
    """What one request got from a step. A chunk that does not end its prefill gets no tokens."""

    request: RequestState
    start: int  # the position of its chunk's first token
    draft: DraftTree
    logits: Logits  # the target's, until its next pass: after the root, and then after each node, accepted or not
    nodes: list[int] = field(default_factory=list)  # the draft tokens that stay in the KV cache
    tokens: list[VerifiedToken] = field(default_factory=list)  # those of the nodes, and one more
    events: list[Event] = field(default_factory=list)
    hidden: HiddenStates | None = None  # from `start` on: of the chunk's committed tokens, then of the nodes


def verify(request: RequestState, draft: DraftTree, result: ChunkResult) -> AcceptedPath:
    path = AcceptedPath(request, request.cached, draft, result.logits)
    request.last_logits = None
    if len(result.logits):
        try:
            _walk(path)
        except LocalspecError as error:
            request.error = error  # one request's grammar or bias must not end the others in its batch
    if result.hidden is not None:
        committed = len(result.hidden) - len(draft.tokens)
        path.hidden = result.hidden[[*range(committed), *(committed + node for node in path.nodes)]]
    return path


def _walk(path: AcceptedPath) -> None:
    """Commits tokens one by one, just as plain decoding would, for as long as the tree has each of them."""
    request = path.request
    draft = path.draft
    logits = path.logits
    node: int | None = ROOT
    while node is not None:
        children = draft.children(node)
        request.last_logits = logits[node + 1]
        verified = _choose(
            request, logits[node + 1], draft.candidates[children[0]] if children else None, len(path.nodes)
        )
        node = None
        source: Source = "target"
        for child in children:
            if draft.tokens[child] == verified.token:
                node = child
                source = draft.candidates[child].source
                request.accepted[source] += 1
                break
        request.commit(verified.token)
        path.tokens.append(verified)
        path.events += request.reply.add(request, source, verified.logits)
        if request.is_finished:
            return
        if node is not None:
            path.nodes.append(node)


def _choose(request: RequestState, logits: Logits, candidate: Candidate | None, depth: int) -> VerifiedToken:
    adjusted = request.sampler.adjusted(logits)
    distribution = request.sampler.distribution(adjusted)
    token = request.rule.choose(request.sampler, distribution, candidate)
    if request.relaxation and candidate and token != candidate.token:
        token = candidate.token if request.relaxation.admits(adjusted, candidate, token) else token
    return VerifiedToken(token, depth, candidate, adjusted, distribution)
