"""A Python tool for a model that calls functions, in OpenAI's style and in Anthropic's.

Give the model the tool, and send back what the matching function makes of its reply:

    with emberd.Client() as client, client.create_session() as session:
        reply = openai.chat.completions.create(model=model, messages=messages, tools=[OPENAI_TOOL])
        message = reply.choices[0].message.model_dump(exclude_none=True)
        messages += [message, *answer_openai(session, message)]

        reply = anthropic.messages.create(
            model=model, max_tokens=4096, messages=messages, tools=[ANTHROPIC_TOOL]
        )
        message = {"role": "assistant", "content": reply.model_dump(exclude_none=True)["content"]}
        messages += [message, *answer_anthropic(session, message)]

Repeat until there is nothing to answer. The model's mistakes go back to it as text, so that it can
mend them. emberd's own faults are raised.
"""

from __future__ import annotations

import json
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any

import emberd

NAME = "run_python"
DESCRIPTION = (
    "Runs Python in a sandbox, as a notebook's cell. Variables and files are kept between calls. "
    "Returns what the code printed, the value of its last expression, and any traceback."
)
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python source to run."}},
    "required": ["code"],
    "additionalProperties": False,
}
OPENAI_TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA, "strict": True},
}
ANTHROPIC_TOOL = {"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}

MAX_CHARACTERS = 8000


@dataclass
class Answer:
    text: str
    is_error: bool = True
    images: list[emberd.Image] = field(default_factory=list)


def answer_openai(session: emberd.Session, message: dict[str, Any]) -> list[dict[str, Any]]:
    """A message for each of the assistant's tool calls. These carry text only."""
    replies = []
    for call in message.get("tool_calls") or []:
        try:
            arguments = json.loads(call["function"]["arguments"])
        except json.JSONDecodeError as error:
            answer = Answer(f"The arguments are not JSON: {error}")
        else:
            answer = call_tool(session, call["function"]["name"], arguments)
        replies.append({"role": "tool", "tool_call_id": call["id"], "content": answer.text})
    return replies


def answer_anthropic(session: emberd.Session, message: dict[str, Any]) -> list[dict[str, Any]]:
    """One message with the results of all the assistant's tool calls, if it made any."""
    results = [
        tool_result(block["id"], call_tool(session, block["name"], block["input"]))
        for block in message["content"]
        if block["type"] == "tool_use"
    ]
    return [{"role": "user", "content": results}] if results else []


def tool_result(call_id: str, answer: Answer) -> dict[str, Any]:
    content: list[dict[str, Any]] = [{"type": "text", "text": answer.text}]
    for image in answer.images:
        data = b64encode(image.data).decode()
        source = {"type": "base64", "media_type": f"image/{image.format}", "data": data}
        content.append({"type": "image", "source": source})
    return {
        "type": "tool_result",
        "tool_use_id": call_id,
        "content": content,
        "is_error": answer.is_error,
    }


def call_tool(session: emberd.Session, name: str, arguments: object) -> Answer:
    if name != NAME:
        return Answer(f"There is no tool {name!r}, only {NAME!r}.")
    if not isinstance(arguments, dict) or not isinstance(arguments.get("code"), str):
        return Answer("The arguments must be an object whose `code` is a string.")
    try:
        result = session.execute(arguments["code"])
    except emberd.ExpiredError as error:
        return Answer(f"Nothing ran: {error.message}. The next call starts with an empty sandbox.")
    except emberd.InvalidRequestError as error:
        return Answer(f"Nothing ran: {error.message}")
    return Answer(describe(result), not result.ok, result.images)


def describe(result: emberd.Result) -> str:
    parts = [result.stdout, result.stderr, result.value or ""]
    if error := result.error:
        parts.append("\n".join(error.traceback) or f"{error.name}: {error.message}")
    elif not result.ok:
        parts.append(f"Ended as {result.status}, with exit code {result.exit_code}.")
    if result.state == "lost":
        parts.append("The interpreter restarted, so all variables are gone.")
    return "\n".join(shorten(part.rstrip()) for part in parts if part.strip()) or "(no output)"


def shorten(text: str) -> str:
    """Keeps a flood of output from filling the model's context."""
    excess, half = len(text) - MAX_CHARACTERS, MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}" if excess > 0 else text
