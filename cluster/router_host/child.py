"""The routing process and each frontend are kept running by the class here, which speaks to them through an RPC."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cluster.process.hangs import hung
from cluster.process.rpc import CallError, ChannelClosedError, Handlers, RpcChannel
from cluster.process.service import Service, first_of
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig
from llm_engine.spec.errors import StartError
from router.frontend.settings import FrontendSettings
from router.settings import DispatchSettings


@dataclass(frozen=True)
class RouterSetup:
    """The routing process, the frontends and each of their replacements start from this record."""

    config: EngineConfig
    dispatch: DispatchSettings
    frontend: FrontendSettings
    stores: tuple[StoreSpec, ...]
    secret: str = field(repr=False)
    log_folder: str
    run_folder: str  # Only the cluster's user can enter it.
    proxied: tuple[int, ...]  # the stores on other hosts, which the routing process reaches through the supervisor

    @property
    def socket_path(self) -> str:
        """The routing process listens here for the frontends."""
        return f"{self.run_folder}/router.sock"

    @property
    def totals_folder(self) -> Path:
        return Path(self.run_folder, "totals")


class ChildService(Service):
    """This service is a Python module in a child process, which is replaced if it ends or stops answering."""

    stable_after_s = 1.0  # Streams wait for it, so only a process that fails at its start is held back.

    def __init__(self, name: str, module: str, handlers: Handlers, start_timeout_s: float) -> None:
        super().__init__(name, start_timeout_s)
        self._module, self._handlers = module, handlers

    def describe(self) -> dict[str, object]:
        return {"pid": self._process.pid, "restarts": self.restarts, "last_error": self.last_error}

    async def _spawn(self) -> None:
        self._channel, self._process = await RpcChannel.spawn(self._module, self._handlers)

    async def _start_step(self, method: str, *arguments: object) -> None:
        try:
            await self._channel.call(method, *arguments)
        except CallError as error:
            raise StartError(str(error)) from error
        except ChannelClosedError as error:
            raise await self._start_failure() from error

    async def _start_failure(self) -> StartError:
        return StartError(f"{self.name} could not start: {await self._exited()}; the logs may say why")

    async def _ended(self) -> str:
        return await first_of(self._exited(), hung(lambda: self._channel.call("ping"), self._process.pid))

    async def _exited(self) -> str:
        status = await self._process.wait()
        return f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"

    async def _clean_up(self) -> None:
        self._channel.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
