"""A relay on loopback that delays both directions: `slow_link.py PORT ROUND_TRIP_SECONDS`."""

import asyncio
import sys


async def carry(reader, writer, delay):
    loop = asyncio.get_running_loop()
    while data := await reader.read(2**20):
        loop.call_later(delay, writer.write, data)
    loop.call_later(delay, writer.close)


async def main(port, round_trip):
    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        directions = (reader, far_writer), (far_reader, writer)
        carrying = [carry(*ends, round_trip / 2) for ends in directions]
        await asyncio.gather(*carrying, return_exceptions=True)

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    print(f"JAX_BACKEND_TARGET=grpc://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
