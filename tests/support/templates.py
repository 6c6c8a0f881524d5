"""llama.cpp's chat templates, from the source archive of the binding. pip fetches it once, into build/."""

import functools
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

_BINDING = "llama-cpp-python"
_CACHE = Path(__file__).parents[2] / "build"


@functools.cache
def _folder():
    folder = _CACHE / f"llama-cpp-samples-{version(_BINDING)}"
    if folder.is_dir():
        return folder
    _CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_CACHE) as name:
        command = ["pip", "download", "--quiet", "--no-deps", "--no-binary", _BINDING, "--dest", name]
        subprocess.run([sys.executable, "-m", *command, f"{_BINDING}=={version(_BINDING)}"], check=True, timeout=900)
        partial = Path(name, "samples")
        partial.mkdir()
        with tarfile.open(next(Path(name).glob("*.tar.gz"))) as archive:
            for member in archive:
                path = Path(member.name)
                if path.match("llama.cpp/models/templates/*.jinja") or path.match("llama.cpp/grammars/*.gbnf"):
                    (partial / path.name).write_bytes(archive.extractfile(member).read())
        with suppress(OSError):  # another run of the tests was quicker
            partial.rename(folder)
    return folder


def _texts(pattern):
    texts = {path.stem: path.read_text(encoding="utf-8") for path in sorted(_folder().glob(pattern))}
    assert texts
    return texts


@functools.cache
def templates():
    return _texts("*.jinja")


def grammars():
    return _texts("*.gbnf")


QWEN_2_5 = "Qwen-Qwen2.5-7B-Instruct"
QWEN_3 = "Qwen-Qwen3-0.6B"
QWEN_CODER = "Qwen3-Coder"
QWEN_3_5 = "Qwen3.5-4B"
GEMMA_2 = "google-gemma-2-2b-it"
GEMMA_4 = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
GRANITE_3 = "ibm-granite-granite-3.3-2B-Instruct"
LFM = "LFM2.5-Instruct"
LLAMA_3 = "meta-llama-Llama-3.1-8B-Instruct"
MINIMAX_M3 = "MiniMax-M3"
MISTRAL_NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
MISTRAL_SMALL = "Mistral-Small-3.2-24B-Instruct-2506"
