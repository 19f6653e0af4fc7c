"""Spares commands, ranks and Ray's processes their imports, which would be a third of the suite's time.

Such a process hands its arguments, environment and open files to a server that has done the imports, and a
fork of the server does its work. The first process stays as a proxy: it passes signals on, takes the fork
with it if it is killed, and ends as the fork ends. Without the variable FOLDER, processes start as usual.
"""

import gc
import marshal
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from itertools import dropwhile

FOLDER = "PRM_TEST_FORKS"  # it holds the server's socket, and for each proxy a link to its fork's id
FIRST = "PRM_TEST_FIRST"  # code that each new process runs, whether or not it is a fork
# The modules and scripts that are forked, by how their names end. So are the ranks that torch spawns.
PROGRAMS = (
    *("prm_cli", "prm_serve.background", "/large_models.py", "/launches.py"),
    *("/default_worker.py", "/agent.py", "/agent/main.py", "/dashboard.py", "/bin/serve"),
    *("/torchrun", "/deepspeed", ".launch"),
    *("grpo.py", "/grpo_steps.py", "/prm_trainer.py", "/verl_step.py"),
)
IMPORTS = (
    *("prm_cli.main", "prm_train.selfplay.run", "prm_train.selfplay.ray_samplers", "prm_serve.app"),
    *("prm.scorers.local", "transformers.models.llama.modeling_llama", "deepspeed", "peft", "datasets"),
    *("ray.serve._private.controller", "ray.serve._private.proxy", "ray.serve._private.replica"),
    *("ray.dashboard.agent", "ray.dashboard.http_server_agent", "ray.dashboard.modules.event.event_head"),
    *(f"ray.dashboard.modules.{name}.{name}_agent" for name in ("reporter", "job", "aggregator")),
    "ray._private.runtime_env.agent.runtime_env_agent",
    *("uvicorn.protocols.http.auto", "uvicorn.protocols.websockets.auto", "anyio._backends._asyncio"),
    *("prm_serve.server", "prm_cli.commands", "prm_recipes.report", "httpcore", "wandb"),
    "deepspeed.runtime.zero.muon.muon_optimizer",
)
# A process that has other values than the server starts as usual.
READ_AT_IMPORT = "OMP_NUM_THREADS", "TRITON_INTERPRET", "HF_HOME", "HF_HUB_OFFLINE"
# Ray's agents otherwise take any parent but the raylet for a sign that it has died.
BY_PIPE = "RAY_enable_pipe_based_agent_to_parent_health_check"
PASSED_ON = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1


def real(pid):
    """The process that does the work of this one."""
    with suppress(OSError, KeyError):
        return int(os.readlink(f"{os.environ[FOLDER]}/{pid}"))
    return pid


def hand_over():
    """Returns only if this process has to do its own work."""
    words = list(dropwhile(("-u", "-B", "-P").__contains__, sys.orig_argv[1:])) or [""]
    rank = words[0] == "-c" and words[-1] == "--multiprocessing-fork"
    chosen = rank or words[words[0] == "-m"].endswith(PROGRAMS)
    if FOLDER not in os.environ or not chosen:
        return
    path = sys.path if sys.flags.safe_path else [os.path.dirname(words[0]) or os.getcwd(), *sys.path]
    files = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]
    ignored = [int(number) for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            server.connect(f"{os.environ[FOLDER]}/socket")
            order = os.getpid(), words, dict(os.environ), os.getcwd(), path, files, ignored
            socket.send_fds(server, [marshal.dumps(order)], files)
            fork = int(server.recv(32))
        except (OSError, ValueError):
            return

        def pass_on(number, _):
            with suppress(ProcessLookupError):
                os.kill(fork, number)

        for number in PASSED_ON:
            signal.signal(number, pass_on)
        for file in files:
            os.close(file)
        if (status := int(server.recv(32) or 1)) < 0:
            with suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status)


def serve():
    """Returns only in a fork, with its order."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{os.environ[FOLDER]}/socket")
    listener.listen(128)  # early callers wait for the imports
    import torch

    from prm.cluster import _isolate

    if torch.cuda.is_available():  # which does not survive a fork
        sys.exit()
    os.close(os.pidfd_open(os.getpid()))  # without this call, there is to be no server
    _isolate()
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    for name in IMPORTS:
        __import__(name)
    gc.collect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:  # which closes when pytest ends
        proxy, _ = listener.accept()
        if os.fork() == 0:
            os.setsid()  # a signal to pytest's group must leave it to end its fork
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return fork_and_watch(proxy)
        proxy.close()
    os._exit(0)


def fork_and_watch(proxy):
    message, received, *_ = socket.recv_fds(proxy, 2**17, 253)
    pid, words, environment, *rest = marshal.loads(message)
    if any(environment.get(name, "") != os.environ.get(name, "") for name in READ_AT_IMPORT):
        os._exit(0)
    if (fork := os.fork()) == 0:
        os.setsid()
        proxy.close()
        return received, words, environment, *rest
    link = f"{os.environ[FOLDER]}/{pid}"
    for file in received:
        os.close(file)
    with suppress(OSError):
        os.symlink(str(fork), link)
        proxy.send(b"%d" % fork)
        select.select([proxy, os.pidfd_open(fork)], [], [])
    os.kill(fork, signal.SIGKILL)  # if it has not ended, then its proxy has
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    with suppress(OSError):
        os.unlink(link)
    with suppress(OSError):
        proxy.send(b"%d" % status)
    os._exit(0)


def run(received, words, environment, folder, path, files, ignored):
    """As `python *words` would in the proxy."""
    import fcntl
    import runpy

    from ray._private import utils, worker

    from prm.cluster import _reread_environment

    apart = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*files, *received) + 1) for file in received]
    for file in received:
        os.close(file)
    for file, number in zip(apart, files, strict=True):
        os.dup2(file, number)
        os.close(file)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _reread_environment()
    worker.global_worker.original_visible_accelerator_ids = utils.get_visible_accelerator_ids()
    sys.path[:] = path
    exec(os.environ.get(FIRST, ""), {})
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    run(*serve())
