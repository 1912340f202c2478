"""100 agents of 4 calls of 200 ms, against a provider that admits 6 at once. The ideal is 13.3 s."""

from pathlib import Path

from bench.measuring import peer
from bench.provider import FLEET, Provider

AGENTS, CALLS, SECONDS, AT_ONCE = 100, 4, 0.2, 6


def main(scratch: Path) -> None:
    sides = {
        "fanfold": [*FLEET, str(AGENTS), str(AGENTS)],
        "LangGraph": [*peer("langgraph", "langgraph_agents"), str(AGENTS)],
    }
    for name, argv in sides.items():
        provider = Provider(CALLS, SECONDS, AT_ONCE)
        finished = int(provider.serve(argv, scratch / name).stdout)
        refused = (
            f"{provider.refused} of {provider.calls} calls refused ({provider.refused / provider.calls:.1%})"
        )
        ratio = provider.span / (AGENTS * CALLS * SECONDS / AT_ONCE)
        ideal = f" ({ratio:.2f} x ideal)" if finished == AGENTS else ""
        print(f"  {name:12}{finished:4} finished  {refused}  {provider.span:.1f} s{ideal}", flush=True)
