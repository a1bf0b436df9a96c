"""Names processes in a way that survives the reuse of their pids."""

from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ProcessId:
    pid: int
    started_s: float  # since boot, which unlike the time of day never jumps

    @classmethod
    def of(cls, process: psutil.Process) -> "ProcessId":
        return cls(process.pid, process.create_time() - psutil.boot_time())

    def find(self) -> psutil.Process | None:
        """The process, unless it has ended or another one has its pid now."""
        try:
            process = psutil.Process(self.pid)
            same = abs(ProcessId.of(process).started_s - self.started_s) < 0.005
            return process if same and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None

    def alive(self) -> bool:
        return self.find() is not None
