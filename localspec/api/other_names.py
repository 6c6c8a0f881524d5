"""The names that llama-cpp-python and other libraries use, with what to use here."""

import difflib
from collections.abc import Collection, Iterable

from localspec.errors import InvalidOptionError

_OPTIONS = {
    **dict.fromkeys(["model_path", "repo_id", "filename"], "give the model first: a path, a name or org/repo[:QUANT]"),
    **dict.fromkeys(["n_ctx", "num_ctx", "context_size"], "use ctx_size"),
    **dict.fromkeys(["n_gpu_layers", "num_gpu"], "use gpu_layers"),
    **dict.fromkeys(["n_threads", "n_threads_batch", "num_thread"], "use threads"),
    **dict.fromkeys(["lora_path", "lora_scale", "lora_base"], "use lora=[(path, scale)]"),
    **dict.fromkeys(["type_k", "type_v"], "use cache_type"),
    **dict.fromkeys(["chat_handler", "clip_model_path"], "use mmproj for images, or chat_template"),
    **dict.fromkeys(["num_predict", "n_predict", "max_new_tokens", "max_completion_tokens"], "use max_tokens"),
    **dict.fromkeys(["response_format", "format"], "use json_schema"),
    **dict.fromkeys(["embedding", "embeddings", "pooling_type"], "leave it out: the file says whether a model embeds"),
    **dict.fromkeys(["logits_all", "top_logprobs"], "use logprobs"),
    **dict.fromkeys(["main_gpu", "split_mode", "tensor_split"], "leave it out: layers are spread by free memory"),
    **dict.fromkeys(
        ["n_batch", "n_ubatch", "flash_attn", "use_mmap", "use_mlock", "offload_kqv", "op_offload", "swa_full", "numa"],
        "leave it out: localspec chooses that itself",
    ),
    "chat_format": "use chat_template, or leave it out for the model's own",
    "draft_model": "use draft",
    "rpc_servers": "use rpc",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "temp": "use temperature",
    "stream": "use model.stream(messages), or model.complete(prompt, stream=True)",
    "verbose": "leave it out: notices go to the localspec logger, and LOCALSPEC_DEBUG=1 shows llama.cpp's log",
}
MEMBERS = {
    "create_chat_completion": "chat or stream",
    "create_completion": "complete",
    "generate": "complete",
    "create_embedding": "embed",
    "n_ctx": "info.context_size",
    "model_path": "info.path",
}


def check_names(given: Iterable[str], known: Collection[str], only_for_loading: Collection[str] = ()) -> None:
    for name in given:
        if name in known:
            continue
        if name in only_for_loading:
            raise InvalidOptionError(f"{name} is an option of load, and not of a request.", name)
        if name in _OPTIONS:
            raise InvalidOptionError(f"{name} is not one of localspec's options: {_OPTIONS[name]}.", name)
        nearest = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"They are {', '.join(known)}."
        raise InvalidOptionError(f"{name} is not one of localspec's options. {hint}", name)
