"""Times warm TCP pulls between two network namespaces, over a link with and without delay.

The link is a pair of TUN devices, whose packets this process holds back and passes on: many kernels
lack netem.
"""

import argparse
import fcntl
import json
import os
import secrets
import select
import struct
import subprocess
import time
from collections import deque
from contextlib import suppress

from results import figure, table

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 65_000
NEAR, FAR, PORT = "10.0.0.1", "10.0.0.2", 5600
ROUND_TRIPS_MS = [2, 20]


def open_tun(name: str) -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return tun


def bring_up(name: str, address: str) -> str:
    return (
        f"ip link set lo up && ip address add {address}/24 dev {name}"
        f" && ip link set {name} mtu {MTU} txqueuelen 10000 up"
    )


def relay(tuns: list[int], delay_s: float, client: subprocess.Popen[bytes]) -> None:
    """Passes each packet to the other device, `delay_s` later, until `client` has exited."""
    held: deque[tuple[float, int, bytes]] = deque()
    while client.poll() is None:
        timeout = max(held[0][0] - time.perf_counter(), 0) if held else 0.1
        for tun in select.select(tuns, [], [], timeout)[0]:
            other = tuns[1 - tuns.index(tun)]
            held.append((time.perf_counter() + delay_s, other, os.read(tun, MTU)))
        while held and held[0][0] <= time.perf_counter():
            _, tun, packet = held.popleft()
            # A device that is not up yet drops packets, as a link would.
            with suppress(OSError):
                os.write(tun, packet)


def median_ms(bench: list[str], round_trip_ms: float) -> float:
    tuns = [open_tun("near"), open_tun("far")]
    script = f'echo && read -r _ && {bring_up("far", FAR)} && exec "$@"'
    listen = ["unshare", "--net", "sh", "-c", script, "sh", *bench, "--listen", f"{FAR}:{PORT}"]
    with subprocess.Popen(
        listen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as server:
        try:
            assert server.stdin and server.stdout
            server.stdout.readline()
            hand_over = f"ip link set far netns {server.pid}"
            subprocess.run(f"{hand_over} && {bring_up('near', NEAR)}", shell=True, check=True)
            server.stdin.write(b"\n")
            if not server.stdout.readline():
                raise SystemExit("the producer did not start")
            client = subprocess.Popen(
                [*bench, "--rounds", "40", "--connect", f"{FAR}:{PORT}"], stdout=subprocess.PIPE
            )
            relay(tuns, round_trip_ms / 2e3, client)
        finally:
            server.terminate()
            for tun in tuns:
                os.close(tun)
    if client.returncode != 0:
        raise SystemExit("the pulls failed")
    return float(json.loads(client.communicate()[0])["median_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/delay", description=__doc__)
    parser.add_argument(
        "--workload", default="short", help="as in `kvferry bench` (default: short)"
    )
    workload = parser.parse_args().workload
    os.environ["KVFERRY_SECRET"] = secrets.token_hex()
    flags = ["--workload", workload, "--transport", "tcp", "--json"]
    bench = [os.environ["KVFERRY_BIN"], "bench", *flags]

    streaming_ms = median_ms(bench, 0)
    rows = [["0", figure(streaming_ms), "-"]]
    for round_trip_ms in ROUND_TRIPS_MS:
        pull_ms = median_ms(bench, round_trip_ms)
        extra = (pull_ms - streaming_ms) / round_trip_ms
        rows.append([str(round_trip_ms), figure(pull_ms), figure(extra)])
    print(table(["Round trip, ms", f"A warm `{workload}` pull, ms", "Round trips (goal: 2)"], rows))


if __name__ == "__main__":
    main()
