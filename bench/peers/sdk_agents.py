"""`sdk_agents.py AGENTS [streamed]` runs the Agents SDK's agents at once and prints how many finished."""

import asyncio
import sys
from pathlib import Path

import openai
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled


@function_tool(name_override="Read")
def read(file_path: str) -> str:
    """Read a file."""
    return Path(file_path).read_text()


async def main(agents: int, streamed: bool) -> None:
    set_tracing_disabled(True)

    async def finishes(number: int) -> bool:
        if streamed:
            result = Runner.run_streamed(agent, f"Task {number}")
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, f"Task {number}")
        return bool(result.final_output)

    async with openai.AsyncOpenAI() as client:
        agent = Agent(name="reader", model=OpenAIChatCompletionsModel("scripted", client), tools=[read])
        print(sum(await asyncio.gather(*map(finishes, range(agents)))))


asyncio.run(main(int(sys.argv[1]), "streamed" in sys.argv))
