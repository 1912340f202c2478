import io
from contextlib import redirect_stdout

from fanfold.cli import execute


def command(*args, code=0):
    """What a command prints, without the cost of starting Python."""
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as stdout:
        assert execute(list(map(str, args))) == code
    return stdout.buffer.getvalue().decode()
