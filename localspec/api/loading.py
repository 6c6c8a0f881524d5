"""Puts an engine together from model files. Importing it loads llama.cpp."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np

from localspec.api import timing
from localspec.api.drafts import Draft, head_draft, layers_of, model_draft, passes_its_trial, unless_it_fails
from localspec.api.embedding import Embedder, load_embedder
from localspec.api.planning import plan_load
from localspec.api.priming import Primer
from localspec.api.saving import open_disk_cache
from localspec.backend import devices, fit, trial
from localspec.backend.context import Context
from localspec.backend.header import Header, read_header
from localspec.backend.heads import HeadSpec
from localspec.backend.model import Weights
from localspec.backend.unused_gpu import unused_gpu
from localspec.backend.vocabulary import Vocabulary
from localspec.chat.prompter import Prompter
from localspec.chat.template import CHATML, ChatTemplate
from localspec.contracts.backend import Chunk
from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.drafters.bridge import BridgedDrafter
from localspec.drafters.grammar import GrammarDrafter
from localspec.drafters.lookup import LookupDrafter
from localspec.drafters.successors import SuccessorDrafter
from localspec.engine.engine import Engine
from localspec.errors import InvalidInputError
from localspec.hub.pair import ModelFiles, model_files
from localspec.speculation.drafter import Drafter
from localspec.speculation.planner import Planner
from localspec.system import files
from localspec.system.terminal import waiting

log = logging.getLogger("localspec")

# What a draft step costs beyond its share of the weights, for plans that may not use timings.
_DRAFT_OVERHEAD = 0.05
# At a template file's start, or after a tag at its end. After plain text they may be meant.
_STRAY_BLANK_LINES = re.compile(r"\A\s*\n|(?<=[%}#]})[ \t]*\n\s*\Z")
# Our options, by the names that a file has for them under general.sampling.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


class LoadedModel(NamedTuple):
    engine: Engine
    info: ModelInfo
    weights: Sequence[Weights]
    defaults: Mapping[str, Any]  # the model's own, for `Settings.over`
    primer: Primer | None  # if the prior is of use

    @property
    def tokenizer(self) -> Vocabulary:
        return self.weights[0].vocabulary

    def check_files(self) -> None:
        for each in self.weights:
            each.watch.check()


def load_model(
    options: LoadOptions, resources: ExitStack, models: ModelFiles | None = None, *, may_crash: bool = False
) -> LoadedModel:
    """Closing `resources` frees whatever was loaded, also after a failure. `may_crash` is for a watched process."""
    template_source = _read_template(options)
    offered = fit.offered_devices(options)  # a worker that is down is reported before any download
    models = models or model_files(options)
    with waiting("Loading the model"):
        return _load(options, resources, models, fit.Budget.measure(options, offered), template_source, may_crash)


def load_any_model(options: LoadOptions, resources: ExitStack) -> LoadedModel | Embedder:
    _read_template(options)  # these two report their trouble before any download
    fit.offered_devices(options)
    models = model_files(options)
    if read_header(models.target, skim=True, any_task=True).task == "generate":
        return load_model(options, resources, models)
    return load_embedder(options, resources, models)


def _load(
    options: LoadOptions,
    resources: ExitStack,
    models: ModelFiles,
    budget: fit.Budget,
    template_source: str | None,
    may_crash: bool,
) -> LoadedModel:
    planned = plan_load(options, models, budget, any_task=False)
    header, wanted, sidecars, plan = planned
    head = wanted if isinstance(wanted, HeadSpec) and plan.draft and passes_its_trial(wanted, options) else None
    _warn_of_an_unused_gpu(options, budget)
    threads = resources.enter_context(closing(devices.ThreadPool(options.threads or devices.default_threads())))

    if not may_crash:
        trial.check(header, options.cache_type)
    with_mtp = bool(head and head.is_in_the_target)
    weights = resources.enter_context(closing(Weights(header, plan.target, with_mtp=with_mtp, loras=sidecars.loras)))
    projector = sidecars.open_projector(options, weights, threads, resources)
    target = Context(weights, plan.context_size, threads, options.sequences, options.cache_type, projector=projector)
    resources.enter_context(closing(target))
    modelfile = models.modelfile
    template = _template(weights, template_source, options)
    tools_template = None if template_source else _tools_template(weights)
    prompter = Prompter(weights.vocabulary, template, target.context_size, tools_template, modelfile.system, projector)
    if plan.context_size > weights.trained_context:
        log.warning("The model was trained on %s tokens; past them its text may degrade.", weights.trained_context)
    target_costs = timing.model_costs(target)
    # Before a head shares the kernels' session, and adds what it leaves to llama.cpp.
    fallbacks = tuple(target.left_to_llama_cpp())
    rounding_caveat = _rounding_caveat(target)
    draft = None
    with unless_it_fails(options):
        if plan.draft and head:
            draft = head_draft(head, plan.draft, target, threads, options.sequences, resources)
        elif plan.draft and isinstance(wanted, Header):
            if not may_crash:
                trial.check(wanted)
            draft_weights = resources.enter_context(closing(Weights(wanted, plan.draft)))
            context = Context(draft_weights, plan.draft_context_size, threads, options.sequences, takes_drafts=False)
            draft = model_draft(resources.enter_context(closing(context)), target)
    planner = Planner(target_costs, draft.costs if draft else None)

    def frozen_planner() -> Planner:
        draft_costs = draft.costs.frozen(draft.weight_bytes / header.weight_bytes + _DRAFT_OVERHEAD) if draft else None
        return Planner(target_costs.frozen(1), draft_costs)

    draft_name = f"its own {head.kind} head" if head and head.is_in_the_target else models.draft_name
    info = ModelInfo(
        name=models.name,
        path=header.path,
        draft_path=draft.weights.path if draft else None,
        lookup=options.lookup,
        context_size=target.context_size,
        threads=threads.size,
        gpu=weights.placement.gpu,
        kernel=weights.placement.isa,
        fallbacks=fallbacks,
        rounding_caveat=rounding_caveat,
        draft_name=draft_name if draft else None,
        is_bridged=bool(draft and isinstance(draft.drafter, BridgedDrafter)),
        draft_head=draft.head_kind if draft else None,
        layers=layers_of(weights),
        cpu_expert_layers=weights.placement.cpu_expert_layers,
        draft_layers=draft.layers if draft else {},
        estimated_bytes=planned.estimated_bytes,
        projector_path=projector.path if projector else None,
        loras=tuple((lora.header.path, lora.scale) for lora in sidecars.loras),
        chat_format=prompter.summary,
    )
    # A draft that shares the target's tokens knows all that the prior does.
    primer = Primer(target, options.prime_after) if options.lookup and (not draft or info.is_bridged) else None
    engine = Engine(
        target=target,
        tokenizer=weights.vocabulary,
        prompter=prompter,
        planner=planner,
        frozen_planner=None if info.identical_to_plain else frozen_planner,
        drafters=_drafters(options, target, draft, primer),
        parallel=options.parallel,
        sequences=options.sequences,
        disk_cache=open_disk_cache(options, target, info.projector_path),
    )
    all_weights = [each.weights for each in (target, draft) if each]
    return LoadedModel(engine, info, all_weights, {**_sampling_defaults(header), **modelfile.options}, primer)


def _drafters(options: LoadOptions, target: Context, draft: Draft | None, primer: Primer | None) -> list[Drafter[Any]]:
    """The cheapest first."""
    return [
        GrammarDrafter(),
        LookupDrafter(target.weights.vocabulary, target.context_size, uses_text=options.lookup),
        *([SuccessorDrafter(primer.prior)] if primer else []),
        *([draft.drafter] if draft else []),
    ]


def _warn_of_an_unused_gpu(options: LoadOptions, budget: fit.Budget) -> None:
    if options.gpu_layers != 0 and options.kernel in ("auto", "off") and (advice := unused_gpu()):
        log.warning("%s", advice)
    elif options.gpu_layers and not budget.devices:
        log.warning("--gpu-layers has no effect: this build of llama.cpp finds no GPU.")


def _read_template(options: LoadOptions) -> str | None:
    if options.chat_template is None:
        return None
    source = files.read_text(files.expand(options.chat_template))
    if "messages" not in source:
        raise InvalidInputError(f"{options.chat_template} never uses `messages`. Give a Jinja chat template.")
    return _STRAY_BLANK_LINES.sub("", source)


def _template(weights: Weights, source: str | None, options: LoadOptions) -> ChatTemplate:
    if not source and not weights.chat_template:
        log.warning("%s has no chat template, so chats use ChatML. --chat-template FILE sets one.", weights.path.name)
    origin = str(options.chat_template or weights.path)
    vocabulary = weights.vocabulary
    return ChatTemplate(source or weights.chat_template or CHATML, origin, vocabulary.bos_text, vocabulary.eos_text)


def _tools_template(weights: Weights) -> ChatTemplate | None:
    source = weights.header.metadata.get("tokenizer.chat_template.tool_use")
    if not isinstance(source, str) or not source.strip():
        return None
    try:
        return ChatTemplate(source, str(weights.path), weights.vocabulary.bos_text, weights.vocabulary.eos_text)
    except InvalidInputError as error:
        log.warning("The template for tools is left out. %s", error)
        return None


def _sampling_defaults(header: Header) -> dict[str, Any]:
    values = {name: header.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    # A file holds 0.7 as 0.699999988.
    return {name: round(value, 6) for name, value in values.items() if isinstance(value, int | float)}


def _rounding_caveat(target: Context) -> str | None:
    placement = target.weights.placement
    if not placement.isa:
        return f"llama.cpp's kernels run ({placement.why_not_our_kernels})"
    if placement.offload:
        return "llama.cpp's kernels run attention and the offloaded layers"
    if left := target.left_to_llama_cpp():
        return f"llama.cpp's kernels run {left[0]}" + (f" and {len(left) - 1} more" if len(left) > 1 else "")
    if target.weights.is_recurrent and not _ignores_the_batch(target):
        return "llama.cpp's kernels run the recurrent layers"
    return None


def _ignores_the_batch(context: Context) -> bool:
    """Recurrent layers stay llama.cpp's, and some kinds take another path for a batch than for one token."""
    tokens = [token % context.vocabulary_size for token in range(300, 306)]
    together = context.forward([Chunk(0, tokens, 1)])[0].logits.copy()
    context.rewind(0, ())
    apart = [context.forward([Chunk(0, [token], 1)])[0].logits.copy() for token in tokens][-1]
    context.rewind(0, ())
    return np.array_equal(together, apart)
