"""A chat template with tools and thinking, and a reply for a scripted model to give under it."""

TEMPLATE = """\
{% for tool in tools or [] %}tool: {{ tool | tojson }}
{% endfor %}
{% for m in messages %}{{ m.role }}: {{ m.content }}
{% for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", \
"arguments": {{ call.function.arguments | tojson }}}</tool_call>
{% endfor %}
{% endfor %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}"""

THOUGHT = "Two tools will do."
ANSWER = "Let me look."
SCRIPT = [
    "<think>",
    f"\n{THOUGHT}\n</th",
    "ink>\n\n",
    ANSWER,
    '\n<tool_call>\n{"name": "weather", "argu',
    'ments": {"city": "Orléans", "days": 2}}\n</tool_call>\n<tool',
    '_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
]
CALLS = [("weather", {"city": "Orléans", "days": 2}), ("clock", {})]
_WEATHER = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"type": "object", "properties": _WEATHER, "required": ["city"]}},
    },
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}},
]
