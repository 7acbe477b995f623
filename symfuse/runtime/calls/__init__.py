"""The way of every call: its key, its request, its plan, and the executor that runs that.

The names here are those that an operation is written with.
"""

from symfuse.runtime.calls.checks import check_tensor
from symfuse.runtime.calls.group import Group
from symfuse.runtime.calls.planner import Planner
from symfuse.runtime.calls.request import WRITTEN, Delivery, Out, Output, Request, is_written
from symfuse.runtime.launch.buffers import Buffer, Buffers
from symfuse.runtime.startup.communicator import Communicator
