"""The ranks of a training job: starting them on this machine, or joining a launcher's, and agreeing."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import cache
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from traceback import format_exc
from types import ModuleType
from typing import Any, TypeVar, cast

import cloudpickle
import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from prm.errors import InputError, PRMError
from prm.model.loading import default_device, release_gpu_memory
from prm.runtime.process_state import restoring, showing_gpus
from prm.runtime.progress import show_logs
from prm_train.engine.launch import launch_variables, launched_ranks
from prm_train.engine.stopping import deferred_signals, stopped_by

T = TypeVar("T")

# ZeRO-3 would repeat this at every update.
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)


class _Crash(str):
    """Why a rank ended, if that was no error of ours."""


def count_ranks(nproc: int) -> int:
    """Those that a launcher has started, or else `nproc`."""
    if (ranks := max(launched_ranks(), _connected())) == 1:
        return nproc
    if nproc not in (1, int(launch_variables().get("LOCAL_WORLD_SIZE", ranks))):
        raise InputError(
            f"nproc is {nproc}, but the launcher has started another number of processes on this machine. "
            "Set nproc=1, and let the launcher decide."
        )
    return ranks


def run_on_ranks(work: Callable[[], T], nproc: int, apart: bool = False, gpus: str | None = None) -> T:
    """Run `work` on every rank and return rank 0's result.

    A launcher's rank is this process, and so is a single one unless it is to run `apart`, or on other `gpus`.
    """
    if (nproc == 1 and not (apart or gpus)) or _connected() > 1:
        # A LOCAL_RANK that stayed would make the user's next trainer think that a launcher started it.
        # ZeRO-3 replaces `linear` for good, with a slower one.
        linear = torch.nn.functional.linear
        try:
            with restoring(), torch.random.fork_rng(devices=[]):
                result = work()
        finally:
            torch.nn.functional.linear = linear
        gc.collect()  # an engine is full of cycles, and the next stage needs its memory
        return result
    if not gpus:
        _require_devices(nproc)
    release_gpu_memory()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        replies = multiprocessing.get_context("spawn").SimpleQueue()  # CUDA does not survive a fork
        # The work travels by value, so a rank need not run the user's script again to find their functions.
        arguments = nproc, Path(folder), cloudpickle.dumps(work), replies
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            with showing_gpus(gpus):
                ranks = torch.multiprocessing.start_processes(
                    _rank_main, arguments, nproc, join=False, start_method="spawn"
                )
        finally:
            sys.modules["__main__"] = script
        for process in ranks.processes:
            stack.callback(process.join)
            stack.callback(process.kill)
        # Rank 0 tells the others, and all save before they end.
        received = stack.enter_context(deferred_signals(ranks.processes[0].terminate))
        early: list[object] = []
        try:
            while not ranks.join(timeout=0.2):
                early += [] if replies.empty() else [replies.get()]  # a long one would block its sender
        except ProcessException as error:
            # The ranks that a killed one leaves behind can tell only of a closed connection.
            killed = getattr(error, "signal_name", None)
            early += [_Crash(str(error)) if replies.empty() else replies.get()]
            if killed and isinstance(early[0], _Crash):
                early[0] = _Crash(str(error))
        reply = early[0] if early else None if replies.empty() else replies.get()
    if isinstance(reply, PRMError):
        raise reply
    if received:
        raise stopped_by(received[0])
    if isinstance(reply, _Crash):
        raise PRMError(f"A training rank died: {reply}")
    return cast(T, reply)


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 works while the others wait. All get its result, or its error."""
    if launched_ranks() > 1 and not dist.is_initialized():
        _join_launcher()
    if _connected() == 1:
        return work()
    group, reply = _patient_group(), cast(list[Any], [None])
    if dist.get_rank() == 0:
        try:
            reply[0] = work()
        except PRMError as error:
            reply[0] = error
    dist.broadcast_object_list(reply, src=0, group=group)
    if isinstance(reply[0], PRMError):
        raise reply[0]
    return cast(T, reply[0])


def from_every_rank(value: T) -> list[T]:
    values = [value] * _connected()
    if len(values) > 1:
        dist.all_gather_object(values, value, _patient_group())
    return values


def highest(*values: int) -> list[int]:
    """Of each value, over all ranks, however late some are."""
    if _connected() == 1:
        return list(values)
    tensor = torch.tensor(values, device=default_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX, _patient_group())
    return tensor.tolist()


def join_ranks() -> ModuleType:
    """DeepSpeed, imported and connected. A process that belongs to no group gets one of its own."""
    if not dist.is_initialized():
        _connect_here(0, 1, dist.HashStore())
    os.environ.setdefault("LOCAL_RANK", "0")
    # DeepSpeed refuses one that differs, as it does where mpirun has started torchrun, or one task.
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]
    deepspeed = import_deepspeed()
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    return deepspeed


def import_deepspeed() -> ModuleType:
    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # This would probe every operator, printing to stdout where there is no nvcc. On a CPU it would then
    # compile one, which takes a minute.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    return cast(ModuleType, deepspeed)


def _connected() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@cache
def _patient_group() -> Any:
    """Encoding a large data set takes longer than NCCL's ten minutes."""
    group = dist.new_group(timeout=timedelta(hours=12))
    # NCCL connects a group at its first use, and waits for that only as long as the default group would.
    dist.all_reduce(torch.zeros(1, device=default_device()), group=group)
    return group


def _require_devices(ranks: int) -> None:
    if torch.cuda.is_available() and ranks > (gpus := torch.cuda.device_count()):
        advice = " Under srun, give --gpus-per-node, and not --gpus-per-task." * (
            "SLURM_PROCID" in os.environ
        )
        raise InputError(
            f"{ranks} ranks were asked for on this machine, but it has {gpus} GPUs. Each rank needs a GPU "
            f"of its own.{advice}"
        )


def _join_launcher() -> None:
    told_its_rank, launch = "RANK" in os.environ, launch_variables()
    _require_devices(int(launch.get("LOCAL_WORLD_SIZE") or int(launch["LOCAL_RANK"]) + 1))
    os.environ.update(launch)
    # The first of several nodes may call itself localhost too.
    here = launch.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or launch["WORLD_SIZE"]
    if launch["MASTER_ADDR"] in ("127.0.0.1", "localhost", "::1") and here == launch["WORLD_SIZE"]:
        _use_loopback()
    try:
        _connect()
    except dist.DistError as error:
        raise PRMError(
            f"The {launch['WORLD_SIZE']} ranks could not meet at {launch['MASTER_ADDR']}, port "
            f"{launch['MASTER_PORT']}. Set MASTER_ADDR and MASTER_PORT to an address and a free port that "
            f"every rank can reach. {error}"
        ) from None
    # srun and mpirun also start tasks that have nothing to do with one another.
    if not told_its_rank and len(set(from_every_rank(tuple(sys.argv[1:])))) > 1:
        raise InputError(
            "The launcher's tasks have different arguments, so they cannot be the ranks of one training. "
            "To run each alone, set WORLD_SIZE=1."
        )


def _connect_here(rank: int, world: int, store: dist.Store) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    _use_loopback()
    _connect(store=store, rank=rank, world_size=world)


def _use_loopback() -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def _connect(**group: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **group)
    if not torch.cuda.is_available():  # NCCL's could wait for ranks that an error has left in a collective
        atexit.register(dist.destroy_process_group)
    if _connected() > 1:
        _patient_group()


def _rank_main(rank: int, world: int, folder: Path, work: bytes, replies: SimpleQueue) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its ranks
    # A scheduler signals every process, but rank 0 decides when to stop, and needs the others to save.
    if rank:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    show_logs(quiet=rank > 0)
    torch.set_num_threads(max(1, torch.get_num_threads() // world))
    # A file store opens no port.
    _connect_here(rank, world, dist.FileStore(str(folder / "store"), world))
    import_deepspeed()
    gc.freeze()  # DeepSpeed collects often, and would walk all that is imported each time
    try:
        result = cloudpickle.loads(work)()
    except Exception as error:
        # Sent while its connections are open, so that it comes before the errors that it causes.
        replies.put(error if isinstance(error, PRMError) else _Crash(f"rank {rank}\n{format_exc()}"))
        os._exit(1)  # the other ranks may be waiting in a collective
    dist.barrier()
    if rank == 0:
        replies.put(result)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
