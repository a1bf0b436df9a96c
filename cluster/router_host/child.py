"""Keep the routing process or a frontend running, in a child process of the supervisor."""

from collections.abc import Sequence
from contextlib import suppress

from cluster.process.children import spawn_child
from cluster.process.hangs import hung
from cluster.process.service import Service, first_of
from llm_engine.spec.errors import StartError
from router.calls import Ping
from worker_link.rpc import CallError, ChannelClosedError, Handler, RpcCall


class ChildService(Service):
    """A Python module in a child process, which is replaced if it ends or stops answering."""

    stable_after_s = 1.0  # Streams wait for it, so only a process that fails at its start is held back.

    def __init__(self, name: str, module: str, handlers: Sequence[Handler], start_timeout_s: float) -> None:
        super().__init__(name, start_timeout_s)
        self._module, self._handlers = module, handlers

    def describe(self) -> dict[str, object]:
        return {"pid": self._process.pid, "restarts": self.restarts, "last_error": self.last_error}

    async def _spawn(self) -> None:
        self._channel, self._process = await spawn_child(self._module, self._handlers)

    async def _start_step(self, call: RpcCall[None]) -> None:
        try:
            await self._channel.call(call)
        except CallError as error:
            raise StartError(str(error)) from error
        except ChannelClosedError as error:
            raise await self._start_failure() from error

    async def _start_failure(self) -> StartError:
        return StartError(f"{self.name} could not start: {await self._exited()}; the logs may say why")

    async def _ended(self) -> str:
        return await first_of(self._exited(), hung(lambda: self._channel.call(Ping()), self._process.pid))

    async def _exited(self) -> str:
        status = await self._process.wait()
        return f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"

    async def _clean_up(self) -> None:
        self._channel.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
