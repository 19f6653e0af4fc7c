"""Starting the ranks of a training job on this machine, and joining them."""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from types import ModuleType
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from prm.errors import InputError, PRMError
from prm.progress import console

T = TypeVar("T")

# DeepSpeed logs to stdout, which is for results. Saving a model imports it too, so this cannot wait.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


def run_on_ranks(work: Callable[[], T], nproc: int) -> T:
    """Run `work` on every rank and return rank 0's result. One rank means this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("Outside launchers are not supported. Start several ranks with --nproc.")
    if nproc == 1:
        result = work()
        gc.collect()  # an engine is full of cycles, and the next stage needs its memory
        return result
    if torch.cuda.is_available() and nproc > torch.cuda.device_count():
        raise InputError(f"{nproc} ranks were asked for, but there are {torch.cuda.device_count()} GPUs.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        replies = multiprocessing.get_context("spawn").SimpleQueue()
        ranks = torch.multiprocessing.spawn(
            _rank_main, (nproc, Path(folder), work, replies), nproc, join=False
        )
        for process in ranks.processes:
            stack.callback(process.join)
            stack.callback(process.kill)
        try:
            while not ranks.join():
                pass
        except ProcessException as error:
            if replies.empty():
                raise PRMError(f"A training rank died: {error}") from None
        reply = replies.get()
    if isinstance(reply, PRMError):
        raise reply
    return cast(T, reply)


def join_ranks() -> ModuleType:
    """DeepSpeed, imported and connected. A process that belongs to no group gets one of its own."""
    if not dist.is_initialized():
        _connect(0, 1, dist.HashStore())
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # On a CPU it would otherwise compile a shared-memory operator: a minute, and a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    return cast(ModuleType, deepspeed)


def _connect(rank: int, world: int, store: dist.Store) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    atexit.register(dist.destroy_process_group)


def _rank_main(rank: int, world: int, folder: Path, work: Callable[[], object], replies: SimpleQueue) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its ranks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    console.quiet = rank > 0
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    # A file store opens no port.
    _connect(rank, world, dist.FileStore(str(folder / "store"), world))
    try:
        result = work()
    except PRMError as error:
        replies.put(error)
        os._exit(1)  # the other ranks may be waiting in a collective
    dist.barrier()
    if rank == 0:
        replies.put(result)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
