def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"call{number}", "type": "function", "function": function}


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's sky", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = [
    said("system", "Be brief."),
    said("user", "Hi"),
    said("assistant", "Yes?"),
    said("user", "Bye"),
]
CALLS = [
    said("user", "Rome or Köln?"),
    said("assistant", None, tool_calls=[call(1, "Rome"), call(2, "Köln")]),
    said("tool", "sun", tool_call_id="call1"),
    said("tool", "rain", tool_call_id="call2"),
]
HERMES_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
)
