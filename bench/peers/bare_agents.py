"""`bare_agents.py AGENTS [streamed]` runs plain SDK loops at once and prints how many finished."""

import asyncio
import json
import sys
from pathlib import Path

import openai

PARAMETERS = {"type": "object", "properties": {"file_path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "Read", "parameters": PARAMETERS}}]


async def main(agents: int, streamed: bool) -> None:
    async def reply(messages: list[dict]) -> tuple[str, str | None, str]:
        """The text, and the id and arguments of any tool call."""
        answer = await client.chat.completions.create(
            model="scripted", messages=messages, tools=TOOLS, stream=streamed
        )
        parts = (
            [chunk.choices[0].delta async for chunk in answer] if streamed else [answer.choices[0].message]
        )
        calls = [call for part in parts for call in part.tool_calls or ()]
        text = "".join(part.content or "" for part in parts)
        return text, calls[0].id if calls else None, "".join(call.function.arguments for call in calls)

    async def finishes(number: int) -> bool:
        messages = [{"role": "user", "content": f"Task {number}"}]
        while True:
            text, call, arguments = await reply(messages)
            if not call:
                return bool(text)
            asked = {"id": call, "type": "function", "function": {"name": "Read", "arguments": arguments}}
            read = Path(json.loads(arguments)["file_path"]).read_text()
            messages.append({"role": "assistant", "content": text, "tool_calls": [asked]})
            messages.append({"role": "tool", "tool_call_id": call, "content": read})

    async with openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()) as client:
        print(sum(await asyncio.gather(*map(finishes, range(agents)))))


asyncio.run(main(int(sys.argv[1]), "streamed" in sys.argv))
