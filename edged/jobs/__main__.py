"""Runs one task, read from stdin, and writes its events to stdout, one JSON value a line.

The task tagged `name` is run by `run(task, report)` in the module `edged.jobs.name`.
"""

import importlib
import os
import sys
import threading
import traceback

import msgspec

from edged.errors import EdgedError, OutOfMemory
from edged.limits.parent_death import die_with_parent
from edged.packages import explain_missing
from edged.schema.jobs import Done, Failed, JobEvent, Task


def main() -> None:
    die_with_parent()
    # Libraries print to stdout, so the events get a descriptor of their own.
    events = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    lock = threading.Lock()

    def report(event: JobEvent) -> None:
        with lock:
            events.write(msgspec.json.encode(event) + b"\n")
            events.flush()

    # The supervisor sends the task once the limits are in place, so nothing large is imported before that.
    task: Task = msgspec.json.decode(sys.stdin.buffer.readline(), type=Task)
    try:
        job = importlib.import_module(f"edged.jobs.{task.__struct_config__.tag}")
        report(Done(msgspec.Raw(msgspec.json.encode(job.run(task, report)))))
    except EdgedError as error:
        report(Failed(error.code, str(error)))
    except MemoryError:
        report(Failed(OutOfMemory.code, "the job could not allocate memory"))
    except Exception as error:
        traceback.print_exc()
        explanation = explain_missing(error, "working on a model")
        report(Failed(EdgedError.code, explanation or f"{type(error).__name__}: {error}"))
    # Tearing down large libraries is slow, and pycuda may abort in it.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
