"""Puts an engine together from model files. Private; importing it loads llama.cpp."""

import logging
import re
import time
from contextlib import ExitStack, closing

from localspec import files
from localspec.backend import devices
from localspec.backend.context import Context
from localspec.backend.header import Header, read_header
from localspec.backend.model import Weights
from localspec.backend.placement import place
from localspec.core import costs
from localspec.core.planner import Planner
from localspec.core.types import Feed
from localspec.engine import Engine
from localspec.errors import InvalidInputError, ModelError
from localspec.events import ModelInfo
from localspec.hub.names import resolve, resolve_draft
from localspec.options import LARGEST_DEFAULT_CONTEXT, SMALLEST_CONTEXT, LoadOptions
from localspec.text.template import CHATML, CHATML_STOP, ChatTemplate

log = logging.getLogger("localspec")

# What a draft step costs beyond its share of the weights, for plans that may not use timings.
_DRAFT_OVERHEAD = 0.05
# At a template file's start, or after a tag at its end. After plain text they may be meant.
_STRAY_BLANK_LINES = re.compile(r"\A\s*\n|(?<=[%}#]})[ \t]*\n\s*\Z")


def load_engine(options: LoadOptions, resources: ExitStack) -> tuple[Engine, ModelInfo]:
    """Closing `resources` frees whatever was loaded, also after a failure."""
    template_source = _read_template(options)
    header = read_header(resolve(options.model))
    draft_path = resolve_draft(options.draft, options.model, header.path)
    draft_header = read_header(draft_path) if draft_path else None
    threads = resources.enter_context(closing(devices.ThreadPool(options.threads or devices.default_threads())))

    def load_weights(header: Header, gpu_layers: int | None) -> Weights:
        return resources.enter_context(closing(Weights(header, place(header, options.kernel, gpu_layers))))

    def open_context(weights: Weights, size: int, cache_type: str = "f16") -> Context:
        return resources.enter_context(closing(Context(weights, max(size, SMALLEST_CONTEXT), threads, 1, cache_type)))

    weights = load_weights(header, options.gpu_layers)
    template = _template(weights, template_source, options)
    draft_weights = None
    if draft_header:
        draft_layers = 0 if options.gpu_layers == 0 else None
        draft_weights = load_weights(
            draft_header, draft_layers if options.draft_gpu_layers is None else options.draft_gpu_layers
        )
        _check_pair(weights, draft_weights)
    if options.gpu_layers and not weights.placement.gpu:
        log.warning("--gpu-layers has no effect: this build of llama.cpp finds no GPU.")
    if not weights.can_rewind:
        log.warning("%s keeps a state that cannot be rewound, so drafting is off.", weights.path.name)

    size = options.ctx_size or min(weights.trained_context, LARGEST_DEFAULT_CONTEXT)
    if size > weights.trained_context:
        log.warning("The model was trained on %s tokens; past them its text may degrade.", weights.trained_context)
    target = open_context(weights, size, options.cache_type)
    draft = open_context(draft_weights, min(size, draft_weights.trained_context)) if draft_weights else None
    planner = Planner(_measure(target), _measure(draft) if draft else None)

    def frozen_planner() -> Planner:
        share = draft_header.weight_bytes / header.weight_bytes + _DRAFT_OVERHEAD if draft_header else 0
        return Planner(planner.target.frozen(1), planner.model.frozen(share) if planner.model else None)

    info = _describe(target, draft, options.lookup and weights.can_rewind, threads.size)
    engine = Engine(
        target=target,
        tokenizer=weights.vocabulary,
        render=template.render,
        planner=planner,
        frozen_planner=None if info.identical_to_plain else frozen_planner,
        draft=draft,
        lookup=info.lookup,
        can_rewind=weights.can_rewind,
        chat_stops=() if template_source or weights.chat_template else (CHATML_STOP,),
    )
    return engine, info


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


def _check_pair(target: Weights, draft: Weights) -> None:
    problem = None
    if stuck := next((weights for weights in (target, draft) if not weights.can_rewind), None):
        problem = f"{stuck.path.name} is a recurrent or hybrid model, whose state cannot be rewound"
    elif difference := draft.vocabulary.difference_from(target.vocabulary):
        problem = f"their tokenizers differ ({difference})"
    if problem:
        raise ModelError(
            f"{draft.path} cannot draft for {target.path.name}: {problem}. "
            "Use a smaller model of the same family, or --draft none."
        )


def _measure(context: Context) -> costs.CostCurve:
    """Times one token. The evaluation before it repacks the weights or warms the GPU."""
    for _ in range(2):
        start = time.perf_counter()
        context.evaluate([Feed(0, [0], 1)])
        seconds = time.perf_counter() - start
        context.rewind(0, ())
    placement = context.weights.placement
    slopes = costs.OUR_KERNELS if placement.isa else costs.GPU if placement.gpu else costs.STOCK_CPU
    return costs.CostCurve(seconds, slopes)


def _describe(target: Context, draft: Context | None, lookup: bool, threads: int) -> ModelInfo:
    placement = target.weights.placement
    caveat = f"llama.cpp's kernels run ({placement.why_not_our_kernels})" if not placement.isa else None
    if left := target.left_to_llama_cpp():
        caveat = f"llama.cpp's kernels run {left[0]}" + (f" and {len(left) - 1} more" if len(left) > 1 else "")
    return ModelInfo(
        name=target.weights.path.name.removesuffix(".gguf"),
        path=target.weights.path,
        draft_path=draft.weights.path if draft else None,
        lookup=lookup,
        context_size=target.context_size,
        threads=threads,
        gpu=placement.gpu,
        kernel=placement.isa,
        fallbacks=tuple(left),
        rounding_caveat=caveat,
    )
