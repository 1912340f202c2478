"""`python langgraph_graph.py JSON` runs a graph of sleeps, given as {name: {"after", "seconds"}}."""

import asyncio
import json
import operator
import sys
from functools import partial
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph


class State(TypedDict):
    done: Annotated[list[str], operator.add]


async def work(name: str, seconds: float, state: State) -> State:
    await asyncio.sleep(seconds)
    return {"done": [name]}


nodes, graph = json.loads(sys.argv[1]), StateGraph(State)
for name, node in nodes.items():
    graph.add_node(name, partial(work, name, node["seconds"]))
    graph.add_edge(node["after"] or START, name)
assert sorted(asyncio.run(graph.compile().ainvoke({"done": []}))["done"]) == sorted(nodes)
