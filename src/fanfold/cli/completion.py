import re
from typing import Literal

from fanfold.cli import build

# As generated, the script works only from a file that has the name of its function.
_ZSH_ENDING = """\
if [[ $funcstack[1] == _fanfold ]]; then
  _cyclopts_fanfold "$@"
else
  compdef _cyclopts_fanfold fanfold
fi"""
# zsh lists options but inserts none if a positional argument has no action, so those get an empty one.
_NO_ACTION = re.compile(r"^( +'[\d*]+:(?:[^:\\\n]|\\.)*)'(?= \\$)", re.MULTILINE)


def command(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """
    Parameters
    ----------
    shell
        The shell that will read the script.
    """
    script = build().generate_completion(shell=shell)
    print(_NO_ACTION.sub(r"\1:()'", script) + _ZSH_ENDING if shell == "zsh" else script)
