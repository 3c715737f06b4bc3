"""A paid service on loopback, and its clients. It fails at random, limits its rate, and counts what it is asked."""

import asyncio
import random
import socket
import threading
import time
from collections import Counter
from typing import Self


class Unavailable(Exception):
    """The service answered 429 or 503."""


class Service:
    """`GET /N` gives N squared after about `seconds`. Or it fails, as `failure_rate` and `rate_limit` say."""

    def __init__(self, seconds: float = 0.02, failure_rate: float = 0.0, rate_limit: float = float("inf")) -> None:
        self._seconds, self._failure_rate, self._rate_limit = seconds, failure_rate, rate_limit
        self._random, self._in_flight = random.Random(0), 0
        self.starts: list[float] = []
        self.answered: Counter[int] = Counter()
        """How often each number was answered, and so paid for."""
        self.failed = self.refused = self.peak = 0

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=4096))
        self.port = int(self._server.sockets[0].getsockname()[1])
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        while self._in_flight:
            time.sleep(0.01)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            number = int((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
            writer.write(b"HTTP/1.0 %d \r\n\r\n%d" % (await self._status(number), number**2))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async def _status(self, number: int) -> int:
        self.starts.append(now := time.monotonic())
        if len(self.starts) > self._rate_limit and now - self.starts[-int(self._rate_limit) - 1] < 1:
            self.refused += 1
            return 429
        self._in_flight += 1
        self.peak = max(self.peak, self._in_flight)
        await asyncio.sleep(self._seconds * self._random.uniform(0.2, 1.8))
        self._in_flight -= 1
        if self._random.random() < self._failure_rate:
            self.failed += 1
            return 503
        self.answered[number] += 1
        return 200


def _square_in(response: bytes) -> int:
    if (status := response.split()[1]) != b"200":
        raise Unavailable(status.decode())
    return int(response.split()[-1])


def ask(port: int, number: int) -> int:
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as response:
        connection.sendall(b"GET /%d HTTP/1.0\r\n\r\n" % number)
        return _square_in(response.read())


async def ask_async(port: int, number: int) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(b"GET /%d HTTP/1.0\r\n\r\n" % number)
        return _square_in(await reader.read())
    finally:
        writer.close()
