"""Measure the memory and the processor time that an idle default cluster takes, beside their targets. Linux only.

python -m benchmarks.idle [MODEL] [--seconds 60] [--threads]
"""

import argparse
import time
from contextlib import suppress
from pathlib import Path

import psutil

from clusterctl import Cluster

TARGET_PSS_GIB = 2.0
TARGET_CORE_PERCENT = 5.0
SETTLE_S = 15.0  # Ray's dashboard goes on starting for a while after the cluster serves.


def title(process: psutil.Process) -> str:
    """Name a process by its module or its script, or else by its program."""
    words = " ".join(process.cmdline()).split()  # A worker's title is one argument, which ends with its model.
    scripts = [word for word in words if word.endswith(".py")]
    return words[words.index("-m") + 1] if "-m" in words else Path((scripts or words)[0]).name[:48]


def thread_seconds(processes: list[psutil.Process]) -> dict[tuple[psutil.Process, str], float]:
    """Read each thread's running time from the scheduler, since sampled ticks miss short wake-ups."""
    seconds = {}
    for process in processes:
        for task in Path(f"/proc/{process.pid}/task").glob("*"):
            with suppress(OSError):
                name = f"{(task / 'comm').read_text().strip()} ({task.name})"
                seconds[process, name] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def process_seconds(process: psutil.Process) -> float:
    """Read a process's clock, which also counts its threads that have ended."""
    return time.clock_gettime(~process.pid << 3 | 2)  # the id that clock_getcpuclockid gives


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--seconds", type=float, default=60, help="how long to watch")
    parser.add_argument("--threads", action="store_true", help="also list the busiest threads")
    arguments = parser.parse_args()
    with Cluster(arguments.model, name="idle", grpc_port=0, http_port=0, dashboard_port=0):
        time.sleep(SETTLE_S)
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]  # This one is the launcher.
        processes = [each for each in processes if each.status() != psutil.STATUS_ZOMBIE]
        threads_before, before = thread_seconds(processes), [process_seconds(each) for each in processes]
        time.sleep(arguments.seconds)
        scale = 100 / arguments.seconds
        percents = [(process_seconds(each) - start) * scale for each, start in zip(processes, before, strict=True)]
        threads = {key: (end - threads_before.get(key, 0)) * scale for key, end in thread_seconds(processes).items()}
        sizes = [each.memory_full_info().pss for each in processes]
        for size_bytes, percent, process in sorted(zip(sizes, percents, map(title, processes), strict=True)):
            print(f"{size_bytes / 2**20:7,.0f} MiB {percent:6.2f}%  {process}")
        if arguments.threads:
            for (owner, name), percent in sorted(threads.items(), key=lambda item: item[1])[-25:]:
                print(f"{percent:18.2f}%  {title(owner)}: {name}")
    print(f"memory (PSS): {sum(sizes) / 2**30:.2f} GiB; target: at most {TARGET_PSS_GIB:g} GiB")
    print(f"processor: {sum(percents):.1f}% of a core; target: at most {TARGET_CORE_PERCENT:g}%")


if __name__ == "__main__":
    main()
