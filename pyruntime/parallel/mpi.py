"""Starting MPI, and ending it when a rank fails."""

import functools
import sys
from typing import Any

from pyruntime.errors import MissingDependency


def import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise MissingDependency(
            "MPI cannot be loaded: install Open MPI or MPICH, and run pip install '.[mpi]' in the "
            "pyruntime folder"
        ) from error
    return MPI


@functools.cache
def abort_on_uncaught_exception() -> None:
    """End the job then: an ordinary exit waits for the other ranks, which wait for this one."""
    mpi = import_mpi()
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        report(*exception)
        sys.stdout.flush()
        sys.stderr.flush()
        if not mpi.Is_finalized():
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort
