"""Words for run ids and agents' nicknames."""

import random

ADJECTIVES = """
    amber bold brave brisk calm clear clever coral crisp deft eager early fair fleet fond frank gentle glad
    golden grand green hardy hazel jolly keen kind lively loyal lucid lucky merry mild neat nimble noble olive
    plucky polite proud quick quiet rapid ready rosy rustic sage sharp silver sleek snug spry steady stout
    sunny swift tidy true vivid warm wise witty young zesty azure
""".split()  # noqa: SIM905
ANIMALS = """
    badger beaver bison camel crane dingo dove eagle egret elk falcon ferret finch fox gecko goose hare hawk
    heron ibex ibis jay kite koala lark lemur llama lynx marten mink mole moose newt okapi orca oriole osprey
    otter owl panda plover puffin quail raven robin seal shrew sloth stoat stork swan tapir tern tiger toucan
    trout turtle vole walrus whale wolf wren yak zebra
""".split()  # noqa: SIM905


def random_name() -> str:
    return f"{random.choice(ADJECTIVES)}-{random.choice(ANIMALS)}"
