"""What llama.cpp can do with each architecture. It cannot be asked, and aborts on what it cannot do."""

from collections.abc import Sequence

from localspec.backend.header import Header
from localspec.contracts.backend import FINAL_STATE

# Their graphs set `t_layer_inp`.
_WITH_LAYER_INPUTS = (
    *("bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss", "granite", "granite_swa"),
    *("granitehybrid", "granitemoe", "graniteswitch", "hunyuan-dense", "hunyuan_vl", "k2-horizon", "lfm2", "lfm2moe"),
    *("lfm3", "llama", "maion-coder", "mimo2", "minicpm", "minimax-01", "minimax-m2", "minimax-m3", "mistral-large4"),
    *("muse-glimmer", "muse-spark", "nanbeige", "nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe"),
    *("qwen3moe", "qwen3next", "qwen3tts", "qwen3vl", "qwen4exp", "ricursive", "sensenova_u1", "zaya1"),
)
# These also set it for the layer past the last.
_WITH_THE_LAST_OUTPUT = ("deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe")
# They have a `graph_mtp`.
WITH_MTP = (
    *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe", "glm5-next", "hy_v3"),
    *("mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "step35", "xing4_0"),
)
WITH_SEVERAL_MTP_BLOCKS = ("mimo2", "step35")
# Their graphs set `t_h_nextn`.
_WITH_A_FINAL_STATE = (*WITH_MTP, "deepseek2-ocr", "gemma4", "gpt-oss", "mistral4", "nemotron_h")
# These heads make a state only for the entries that want logits, and must be asked for just those. The others make one
# for every entry, and if asked for just those they give the batch's first.
WITH_MASKED_HEAD_STATES = ("deepseek4", "gemma4-assistant", "mimo2", "qwen3next", "step35")
# `llm_arch_supports_rs_rollback`
WITH_ROLLBACK = (
    *("bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "glm5-next", "inkling2", "inkling2_loop", "kimi-k3"),
    *("kimi-k31", "lfm2", "lfm2moe", "lfm3", "nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen4exp"),
)


def why_untappable(header: Header, layers: Sequence[int]) -> str | None:
    for layer in layers:
        if layer == FINAL_STATE:
            state = "final state"
            architectures: Sequence[str] = _WITH_A_FINAL_STATE
        elif layer == header.layers:
            state = "last layer's output"
            architectures = _WITH_THE_LAST_OUTPUT
        elif 0 <= layer < header.layers:
            state = "layers' states"
            architectures = _WITH_LAYER_INPUTS
        else:
            return f"it needs the state of layer {layer}, and the model has {header.layers} layers"
        if header.architecture not in architectures:
            return f"llama.cpp does not give out the {state} of a {header.architecture} model"
    return None
