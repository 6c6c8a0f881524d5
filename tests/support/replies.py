"""A call to `f` in each notation, as the models write it. TEXT stands for its string argument."""

from tests.support import templates as names
from tests.support.chats import tool

TOOLS = [tool("f", {"n": {"type": "integer"}, "t": {"type": "string"}})]
_JSON = '{"n": 1, "t": "TEXT"}'
_M3 = "]<]minimax[>["
CALLS = {
    names.QWEN_3: f'<tool_call>\n{{"name": "f", "arguments": {_JSON}}}\n</tool_call>',
    names.QWEN_CODER: "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=t>\nTEXT\n</parameter>\n"
    "</function>\n</tool_call>",
    names.LLAMA_3: f'<|python_tag|>{{"name": "f", "parameters": {_JSON}}}',
    names.MISTRAL_NEMO: f'[TOOL_CALLS][{{"name": "f", "arguments": {_JSON}}}]',
    names.MISTRAL_SMALL: f"[TOOL_CALLS]f[ARGS]{_JSON}",
    names.GEMMA_4: '<|tool_call>call:f{n:1,t:<|"|>TEXT<|"|>}<tool_call|>',
    names.GPT_OSS: f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{_JSON}",
    names.GRANITE_3: f'<|tool_call|>[{{"name": "f", "arguments": {_JSON}}}]',
    names.LFM: '<|tool_call_start|>[f(n=1, t="TEXT")]<|tool_call_end|>',
    names.MINIMAX_M3: f'{_M3}<tool_call>\n{_M3}<invoke name="f">{_M3}<n>1{_M3}</n>{_M3}<t>TEXT{_M3}</t>{_M3}</invoke>\n'
    f"{_M3}</tool_call>",
    names.GEMMA_2: f'<tool_call>\n{{"name": "f", "arguments": {_JSON}}}\n</tool_call>',
    "GLM-4.6": "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n<arg_key>t</arg_key>\n"
    "<arg_value>TEXT</arg_value>\n</tool_call>",
    "Kimi-K2-Instruct": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
    f"{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek-ai-DeepSeek-V3.2": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="n" '
    'string="false">1</｜DSML｜parameter>\n<｜DSML｜parameter name="t" string="true">TEXT</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function"
    f"<｜tool▁sep｜>f\n```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
}
SETTINGS = {"tools": TOOLS, "think": False}
