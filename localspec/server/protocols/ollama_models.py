"""Ollama's descriptions of models."""

import hashlib
import math
import time

from localspec.server.ipc import Loaded
from localspec.server.offers import Offer
from localspec.server.pool import Running
from localspec.server.protocols.base import Json, given
from localspec.server.protocols.ollama import timestamp

# The release of Ollama whose API this follows. Clients compare it with the oldest that they support.
_API_VERSION = "0.12.11"
_CENTURY = 100 * 365 * 86_400  # which Ollama's command line shows as "Forever"


def tag(offer: Offer) -> Json:
    size = offer.header.weight_bytes
    # It only has to tell models apart, and hashing gigabytes would hold up the answer.
    digest = hashlib.sha256(f"{offer.name} {size} {offer.modified}".encode(errors="replace")).hexdigest()
    fields = {"modified_at": timestamp(offer.modified), "size": size, "digest": digest, "details": _details(offer)}
    return {"name": offer.name, "model": offer.name, **fields}


def running(model: Running) -> Json:
    info = model.loaded.info
    on_devices = sum(size for place, size in model.held.items() if place != "RAM")
    # Clients work out the GPU's share from the two, and the host always keeps a little.
    is_all_offloaded = on_devices and not info.layers.get("CPU") and not info.cpu_expert_layers
    return {
        **tag(model.offer),
        "size": on_devices if is_all_offloaded else sum(model.held.values()),
        "size_vram": on_devices,
        "context_length": info.context_size,
        "expires_at": timestamp(time.time() + min(model.seconds_left, _CENTURY)),
        "draft_model": info.draft_name,
        "open_requests": model.open_requests,
    }


def show(offer: Offer, running: Loaded | None) -> Json:
    header = offer.header
    facts = {
        key: value
        for key, value in header.metadata.items()
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    }
    facts.pop("tokenizer.chat_template", None)
    # Clients size their prompts by this, so it is what the server gives, not what the model was trained on.
    context_size = running.info.context_size if running else offer.default_context
    facts[f"{header.architecture}.context_length"] = context_size
    return {
        "modelfile": "",
        "parameters": f"num_ctx {context_size}",
        "template": offer.chat_template,
        "details": _details(offer),
        "model_info": {**facts, "general.parameter_count": offer.parameter_count},
        "capabilities": offer.capabilities,
        "modified_at": timestamp(offer.modified),
        **given(system=offer.system or None),
    }


def version() -> Json:
    return {"version": _API_VERSION}


def _details(offer: Offer) -> Json:
    family = offer.header.architecture
    return {
        **{"parent_model": "", "format": "gguf", "family": family, "families": [family]},
        "parameter_size": offer.parameter_size,
        "quantization_level": offer.header.quantization,
    }
