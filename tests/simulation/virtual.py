"""The simulation's clock, threads, links and store exist on one event loop, so that a seed decides everything."""

import asyncio
import selectors
from collections import deque

import msgspec

from kv_store import Connector, Failure, Stored, StoreError
from llm_engine.spec.sampling import TokenMask
from tests.support.fake_model import fake_mask
from worker_link.stream import CONNECTION_CLOSED


class _NoWaiting(selectors.SelectSelector):
    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could ever happen"
        self.loop.now += timeout
        self.loop.on_turn()
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time jumps to the next timer. `on_turn` runs between any two turns, and so at every await point."""

    def __init__(self, random):
        selector = _NoWaiting()
        super().__init__(selector)
        selector.loop, self.now, self.random, self.on_turn = self, 0.0, random, lambda: None
        self._busy_until = {}
        self.extra_s = 0.0  # A call on a thread adds to this, to take longer.

    def time(self):
        return self.now

    def delay_s(self, usual_s):
        return self.random.expovariate(1 / usual_s) * (30 if self.random.random() < 0.01 else 1)

    def run_in_executor(self, executor, function, *arguments):
        """The call happens at some moment before its future is done, in order if its executor has one thread."""
        future = self.create_future()
        free_at = self._busy_until.get(executor, 0) if getattr(executor, "_max_workers", 1) == 1 else 0
        start = max(self.now, free_at) + self.delay_s(0.005)
        end = self._busy_until[executor] = start + self.delay_s(0.002)

        def run():
            self.extra_s = 0.0
            try:
                settle, outcome = future.set_result, function(*arguments)
            except Exception as error:
                settle, outcome = future.set_exception, error
            self.call_at(end + self.extra_s, lambda: future.done() or settle(outcome))

        self.call_at(start, run)
        return future


class VirtualLink:
    """This is one end of a link. Frames keep their order, take time, and go through the real encoding."""

    def __init__(self, incoming):
        self._decoder = msgspec.msgpack.Decoder(list[incoming])
        self._frames, self._on_the_way, self._arrived = deque(), deque(), asyncio.Event()
        self.closed = self.frozen = False

    @classmethod
    def pair(cls, to_dialler, to_listener):
        """Return the two ends, given the messages that each receives."""
        dialler, listener = cls(to_dialler), cls(to_listener)
        dialler.other, listener.other = listener, dialler
        return dialler, listener

    async def receive(self):
        while not self.closed and (self.frozen or not self._frames):
            self._arrived.clear()
            await self._arrived.wait()
        if self.closed or (frame := self._frames.popleft()) is None:
            raise ConnectionError(CONNECTION_CLOSED)
        return self._decoder.decode(frame)

    def send(self, messages):
        if not self.closed:
            self._post(msgspec.msgpack.encode(messages))

    def close(self):
        self._post(None)
        self.closed = True
        self._arrived.set()

    def break_off(self):
        """Close the link, and lose the frames that are on their way."""
        self._on_the_way = deque(None for _ in self._on_the_way)
        self.close()

    def freeze(self, frozen):
        self.frozen = frozen
        self._arrived.set()

    def _post(self, frame):
        loop = asyncio.get_running_loop()
        self._on_the_way.append(frame)
        loop.call_later(loop.delay_s(0.0005), self._deliver)

    def _deliver(self):
        self.other._frames.append(self._on_the_way.popleft())
        self.other._arrived.set()


class VirtualProcess:
    """A process owns ends of links. Once it is killed they are closed, and it can touch nothing that it has shared."""

    def __init__(self):
        self.alive, self.frozen, self._ends = True, False, []

    def own(self, end):
        self._ends.append(end)
        if self.frozen:
            self.freeze(True)
        if not self.alive:
            end.close()
        return end

    def share(self, thing):
        """Return a stand-in for a store or a board, which does nothing to it after the process's death."""
        return _Shared(self, thing)

    def freeze(self, frozen):
        """Nothing travels to or from the process while it is frozen."""
        self.frozen = frozen
        for end in self._ends:
            end.freeze(frozen)
            end.other.freeze(frozen)

    def kill(self):
        self.alive = False
        for end in self._ends:
            end.close()


class _Shared:
    def __init__(self, process, thing):
        self._process, self._thing = process, thing

    def __getattr__(self, name):
        if name in ("delete", "write"):
            return lambda *arguments: self._process.alive and getattr(self._thing, name)(*arguments)
        return getattr(self._thing, name)


class VirtualMasks:
    """This stands in for a worker's grammar processes. About half of its masks miss the step that needs them."""

    def __init__(self, config, on_ready):
        self._on_ready = on_ready

    def request(self, sequence):
        if sequence.needs_mask:
            sequence.mask, loop = TokenMask(), asyncio.get_running_loop()
            value = fake_mask(sequence.token_ids[sequence.prompt_len :])
            loop.call_later(loop.delay_s(0.005), self._fill, sequence.mask, value)

    def request_draft(self, sequence, draft):
        output, loop = sequence.token_ids[sequence.prompt_len :], asyncio.get_running_loop()
        for count, mask in enumerate(draft.masks, 1):
            loop.call_later(loop.delay_s(0.002), self._fill, mask, fake_mask(output + draft.token_ids[:count]))

    def release(self, sequence):
        pass

    def close(self):
        pass

    def _fill(self, mask, value):
        mask.value = value
        if mask.missed or mask.awaited:
            self._on_ready()


class VirtualStore(Connector):
    def __init__(self, spec):
        super().__init__(spec)
        self.values, self.down, self.full = {}, False, False
        self.item_s = 0.0  # what it takes besides, to put or to get one value

    def put(self, items, fill, ttl_s):
        self._serve(items)
        return [self._put(index, item, fill) for index, item in enumerate(items)]

    def _serve(self, items):
        self.ping()
        if self.item_s:
            asyncio.get_running_loop().extra_s += self.item_s * len(items)

    def _put(self, index, item, fill):
        if self.full:
            return Failure("refused", "the store is full")
        if item.key not in self.values:
            value = bytearray(item.size_bytes)
            if not fill(index, memoryview(value)):
                return Failure("unreadable", "not finite")
            self.values[item.key] = value
        return None

    def get(self, items, consume, ttl_s):
        self._serve(items)
        for index, item in enumerate(items):
            if item.key in self.values:
                consume(index, memoryview(self.values[item.key]))
        return [None if item.key in self.values else Failure("missing", "no such key") for item in items]

    def touch(self, keys, ttl_s):
        self.ping()
        return [key in self.values for key in keys]

    def delete(self, keys):
        self.ping()
        for key in keys:
            self.values.pop(key, None)

    def scan(self):
        self.ping()
        return [Stored(key, len(value), 0.0) for key, value in self.values.items()]

    def ping(self):
        if self.down:
            raise StoreError("the store is down")

    def close(self):
        pass
