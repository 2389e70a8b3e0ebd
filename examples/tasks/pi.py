"""Each task sums its share of a series for pi, and rank 0 adds the shares up."""

import os
import socket
import time

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
MASTER = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def gather() -> float:
    total = 0.0
    with socket.create_server(("", MASTER[1])) as server:
        for _ in range(WORLD_SIZE - 1):
            with server.accept()[0] as peer:
                total += float(peer.makefile().read())
    return total


def send(share: float) -> None:
    while True:
        try:
            with socket.create_connection(MASTER) as master:
                return master.sendall(repr(share).encode())
        except ConnectionRefusedError:
            time.sleep(0.1)


if __name__ == "__main__":
    share = sum(4 * (-1) ** n / (2 * n + 1) for n in range(RANK, 1_000_000, WORLD_SIZE))
    if RANK == 0:
        print(f"pi is about {share + gather():.5f}")
    else:
        send(share)
