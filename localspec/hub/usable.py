"""Whether a file on disk is a model that can run here, as far as its header tells."""

from pathlib import Path

from localspec.backend.header import Header, read_header
from localspec.errors import BadFileError

# Ollama rewrites these while it loads them (llama/compat in its source). llama.cpp knows none of the names, and refuses
# a file with tensors that it does not use.
_OLLAMAS_ARCHITECTURES = ("gptoss", "qwen25vl", "glm4moelite", "deepseekocr", "glmocr", "nemotron_h_omni")
_PROJECTOR_TENSORS = ("v.", "mm.", "a.")


def read_usable(path: Path, *, may_be_a_head: bool = False) -> Header:
    """Skims the header of a model for any task. Raises BadFileError, with the reason, for any other file."""
    header = read_header(path, skim=True, may_be_a_head=may_be_a_head, any_task=True)
    if header.architecture in _OLLAMAS_ARCHITECTURES:
        sign = f"architecture {header.architecture}"
    elif any(name.startswith(_PROJECTOR_TENSORS) for name in header.tensors):
        sign = "a projector inside the model's file"
    else:
        return header
    problem = f"is in a form that only Ollama runs ({sign})"
    way_out = "Use a GGUF of the same model that was made for llama.cpp: `localspec pull org/repo`."
    raise BadFileError(f"{path} {problem}. {way_out}", f"it {problem}")
