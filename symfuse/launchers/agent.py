"""torchrun for one node, with its store on loopback. It is a script, and imports no symfuse.

torchrun has no option for the address that its store listens on. But a process's multi-tenant
stores on one port share a server, so torchrun's finds the one that is started here.
"""

import socket
import sys
import uuid

import torch.distributed as dist
from torch.distributed import run

_LOOPBACK = "127.0.0.1"


def main() -> None:
    listener = socket.create_server((_LOOPBACK, 0))
    store = dist.TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    where = [f"--master-addr={_LOOPBACK}", f"--master-port={store.port}"]
    run.main(["--rdzv-backend=static", f"--rdzv-id={uuid.uuid4()}", *where, *sys.argv[1:]])


if __name__ == "__main__":
    main()
