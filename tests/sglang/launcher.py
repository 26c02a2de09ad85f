"""Imports SGLang once, and forks a server for each line of its input. Prints each one's process id.

Imports are nearly all that the start of a tiny model costs, and each process of a server would pay
for them again. Plugins load after the fork, with the server's own arguments and environment.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys

PRELOADED = [
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.layers.attention.torch_native_backend",
    "sglang.srt.models.registry",
]


def serve(arguments, env, log):
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils import kill_process_tree

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(env)
    sys.argv = ["sglang", "serve", *arguments]

    # SGLang would spawn its schedulers, for the sake of CUDA.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    load_plugins()
    try:
        run_server(prepare_server_args(arguments))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def main():
    # Whatever an import prints stays out of the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    # HiCache compiles this when it is first used, and has every process check that build.
    importlib.import_module("sglang.srt.mem_cache.cpp_utils.native_hash")._load_native_hash_module()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, file=replies, flush=True)
        else:
            replies.close()
            serve(**json.loads(line))
            return


if __name__ == "__main__":
    main()
