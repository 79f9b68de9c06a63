"""The shardkeep program, which Python hosts when it is given a URL."""

import marshal
import os
import pickle
import signal
import sys
from pathlib import Path
from typing import NoReturn

from shardkeep import _core
from shardkeep._base.arguments import DEFAULT_TIMEOUT
from shardkeep._base.errors import InvalidError

from .client import Client, configuration

PROGRAM = Path(_core.__file__).absolute().parent / "bin/shardkeep"
_AGENT = (
    "import marshal, sys; sys.path[:], settings = marshal.load(sys.stdin.buffer); "
    "from shardkeep._storage.program import main; main(settings)"
)


def launcher_for(run: bytes, client: Client | None) -> tuple[list[bytes], bytes]:
    """The command that starts a run's agent, and its standard input."""
    if client is None:
        return [os.fsencode(PROGRAM)], b""
    if run.startswith(b"memory://"):
        raise InvalidError("memory:// is one process's own, and a Checkpointer's agent is another")
    try:
        settings = pickle.dumps((client.options, configuration(), client.timeout, client.digest))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidError(
            f"storage_options go to the agent, which is another process, but {error}. Use plain "
            "values, such as key, secret and profile"
        ) from None
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    command = [sys.executable, "-W", "ignore", "-c", _AGENT]
    return [os.fsencode(word) for word in command], marshal.dumps((path, settings))


def main(settings: bytes | None = None) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("SHARDKEEP_PYTHON", sys.executable)
    if settings is None:
        client = Client({}, DEFAULT_TIMEOUT)
    else:
        options, configured, timeout, digest = pickle.loads(settings)
        configuration().update(configured)
        client = Client(options, timeout)
        client.digest = digest  # Equal options need not pickle to equal bytes.
    arguments = [os.fsencode(word) for word in sys.argv[1:]]
    sys.exit(_core.run_program(client, os.fsencode(PROGRAM), arguments))
