"""torchrun for one node, with its store on loopback. It is a script, and imports no symfuse.

torchrun has no option for the address that its store listens on. But a process's multi-tenant
stores on one port share a server, so torchrun's finds the one that is started here.
"""

import socket
import sys
import uuid

import torch.distributed as dist


def loopback() -> str:
    """IPv4's address for this node, unless the node has IPv6 only."""
    try:
        socket.create_server(("127.0.0.1", 0)).close()
    except OSError:
        return "::1"
    return "127.0.0.1"


def main() -> None:
    from torch.distributed import run  # A rank needs only `loopback`.

    host = loopback()
    listener = socket.create_server(
        (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
    )
    store = dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    address = f"[{host}]" if ":" in host else host
    where = [f"--master-addr={address}", f"--master-port={store.port}"]
    run.main(["--rdzv-backend=static", f"--rdzv-id={uuid.uuid4()}", *where, *sys.argv[1:]])


if __name__ == "__main__":
    main()
