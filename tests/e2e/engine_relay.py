"""Offers the engine at a unix socket over TLS on loopback, to clients of one authority.

Prints the port, and serves until stdin closes.
"""

import asyncio
import contextlib
import ssl
import sys

socket, own, authority = sys.argv[1:]


async def copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
            await writer.drain()


async def relay(reader, writer):
    engine_reader, engine_writer = await asyncio.open_unix_connection(socket)
    await asyncio.gather(copy(reader, engine_writer), copy(engine_reader, writer))


async def main():
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(own)
    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=tls)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.get_running_loop().run_in_executor(None, sys.stdin.read)


asyncio.run(main())
