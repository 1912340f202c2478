"""1,000 native agents at once, each making 4 calls of 200 ms: whole replies, then 200 chunks a call."""

from pathlib import Path

from bench.measuring import peer
from bench.provider import FLEET, Provider

AGENTS, CALLS, SECONDS, CHUNKS = 1_000, 4, 0.2, 200


def main(scratch: Path) -> None:
    for chunks, how in ((1, []), (CHUNKS, ["streamed"])):
        print(f"  {'Streamed' if how else 'Whole replies'}:")
        langgraph = [*peer("langgraph", "langgraph_agents"), str(AGENTS), "journalled", *how]
        sides = {
            "fanfold": [*FLEET, str(AGENTS), str(AGENTS)],
            "LangGraph, SQLite": langgraph,
            "the same on aiohttp": [*langgraph, "aiohttp"],
            "OpenAI Agents SDK": [*peer("agents-sdk", "sdk_agents"), str(AGENTS), *how],
            "bare SDK loop": [*peer("bare", "bare_agents"), str(AGENTS), *how],
        }
        for name, argv in sides.items():
            provider = Provider(CALLS, SECONDS, chunks=chunks)
            measured = provider.serve(argv, scratch / f"{name} {chunks}")
            cpu = f"{measured.cpu:7.1f} s CPU ({measured.cpu / provider.calls * 1000:5.1f} ms a call)"
            rest = f"{measured.wall:7.1f} s wall{measured.megabytes:6.0f} MB"
            print(f"    {name:20}{int(measured.stdout)} finished{cpu}{rest}", flush=True)
