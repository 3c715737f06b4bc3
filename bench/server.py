"""The HTTP server of the `async` workload: it squares a number after 20 ms, on loopback."""

import asyncio
import threading
from functools import cache


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        request = await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(0.02)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n%d" % int(request.split()[1][1:]) ** 2)
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


@cache
def server_port() -> int:
    """Start the server, once, in a thread that ends with this process."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(_answer, "127.0.0.1", 0, backlog=4096))
    threading.Thread(target=loop.run_until_complete, args=[server.serve_forever()], daemon=True).start()
    return int(server.sockets[0].getsockname()[1])
