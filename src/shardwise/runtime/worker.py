"""A rank that `launch` started. It runs each piece of work in turn, and reports on a pipe."""

import os
import pickle
import pkgutil
import sys
import threading
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def _main(folder: Path, pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _work(folder, pipe)
    except Exception as error:
        traceback.print_exc()
        pipe.send(("failed", (type(error).__name__, str(error))))
        os._exit(1)  # without waiting for collectives that will never finish


def _work(folder: Path, pipe: Connection) -> None:
    from shardwise.runtime.ranks import joined

    name, payloads, timeout_s = pickle.loads((folder / "work.pickle").read_bytes())
    function = pkgutil.resolve_name(name)

    def tell(kind: str, value: Any) -> None:
        if os.environ["RANK"] == "0":
            pipe.send((kind, value))

    with joined(timeout_s, (folder / "store").as_uri()) as device:
        for payload in payloads:
            tell("started", None)
            tell("done", function(payload, device, partial(tell, "progress")))


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Connection(int(sys.argv[2])))
