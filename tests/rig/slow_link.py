"""A ProxyCommand that delays each direction by half a round trip: slow_link.py HOST PORT ROUND_TRIP_MS"""

import os
import select
import socket
import sys
import time
from collections import deque

host, port, round_trip_ms = sys.argv[1:]
delay = float(round_trip_ms) / 2000
server = socket.create_connection((host, int(port)))
server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
other_end = {0: server.fileno(), server.fileno(): 1}
on_the_way = deque()
while True:
    timeout = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
    for source in select.select(list(other_end), [], [], timeout)[0]:
        data = os.read(source, 1 << 18)
        on_the_way.append((time.monotonic() + delay, other_end[source] if data else other_end.pop(source), data))
    while on_the_way and on_the_way[0][0] <= time.monotonic():
        _, target, data = on_the_way.popleft()
        if not data:
            sys.exit()
        while data:
            data = data[os.write(target, data) :]
