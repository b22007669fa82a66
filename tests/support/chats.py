"""One chat with tools, a call, its result and reasoning, as transformers wants it and as each format stores it."""

import json

from tests.support.sources import assistant, user

FUNCTION = {
    "name": "weather",
    "description": "The weather in a town.",
    "parameters": {"type": "object", "properties": {"town": {"type": "string", "default": None}}},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"town": "Zürich", "day": None}}
CALL_AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
SYSTEM = {"role": "system", "content": "Answer in Welsh."}
QUESTION, RESULT, THOUGHT = "Rain?\nIn Zürich.", '{"rain": true}', "I should look it up."

EXPECTED = [
    SYSTEM,
    user(QUESTION),
    assistant("") | {"reasoning_content": THOUGHT, "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": RESULT},
]


def _parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


ROWS = {
    "transformers": {"messages": EXPECTED, "tools": TOOLS},
    "openai": {
        "messages": [
            SYSTEM | {"role": "developer"},
            user([{"type": "text", "text": line} for line in QUESTION.split("\n")]) | {"name": "ann"},
            assistant(None)
            | {"reasoning": THOUGHT, "tool_calls": [{"id": "c", "type": "function", "function": CALL_AS_TEXT}]},
            {"role": "tool", "tool_call_id": "c", "content": RESULT},
        ],
        "tools": TOOLS,
    },
    "openai's functions": {
        "messages": [
            SYSTEM,
            user(QUESTION),
            assistant(None) | {"thinking": THOUGHT, "function_call": CALL_AS_TEXT},
            {"role": "function", "name": "weather", "content": RESULT},
        ],
        "functions": [FUNCTION],
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": QUESTION},
            {"from": "function_call", "value": json.dumps(CALL), "reasoning": THOUGHT},
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": "Ydy."},
        ],
        "system": SYSTEM["content"],
        "tools": json.dumps([FUNCTION]),
    },
    "llama-factory": {
        "messages": [
            SYSTEM | {"content": _parts(text=SYSTEM["content"])},
            user(_parts(text=QUESTION)),
            assistant(_parts(reasoning=THOUGHT, tool_call=json.dumps(CALL))),
            {"role": "tool", "content": _parts(text=RESULT)},
        ],
        "tools": json.dumps(TOOLS),
    },
}

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{% for m in messages %}<|{{ m.role }}|>"
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>{% endfor %}<|assistant|>"
)
