"""Finding the processes that a test has started, also those that are forks of the fork server."""

from contextlib import suppress

import psutil

from tests.site.fork_server import real


def titled(title, processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if title in " ".join((working := psutil.Process(real(process.pid))).cmdline()):
                found.append(working)
    return found


def below(pid):
    return psutil.Process(real(pid)).children(recursive=True)
