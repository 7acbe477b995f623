"""The matrix of links between the GPUs that this process sees."""

from collections.abc import Iterator

import torch

from symfuse.doctor import checks
from symfuse.doctor.checks import Finding
from symfuse.runtime.startup import links

_NO_ACCESS = "NO"


def link_matrix() -> Iterator[Finding]:
    gpus = range(checks.gpu_count())
    if not gpus:
        yield Finding("note", "no GPU")
        return
    questions = [links.ask(torch.device("cuda", index)) for index in gpus]
    ports = [links.answer(question) for question in questions]

    def cell(a: int, b: int) -> str:
        if a == b:
            return "-"
        if not torch.cuda.can_device_access_peer(a, b):
            return _NO_ACCESS
        if (source := ports[a]) is None or (target := ports[b]) is None:
            return "yes"
        kind, gbps = links.link_between(source, target)
        return f"{kind} {gbps:g}" if gbps else kind

    rows = [["from \\ to", *map(str, gpus)], *([str(a), *(cell(a, b) for b in gpus)] for a in gpus)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
    if any(ports) and len(gpus) > 1:
        text += "\nin GB/s one way; a GPU's peers share its NVSwitch or PCIe link"
    if any(_NO_ACCESS in row for row in rows):
        fix = (
            "Groups with a pair marked NO run on NCCL. For symfuse's kernels, pick GPUs that reach "
            "each other with CUDA_VISIBLE_DEVICES. `nvidia-smi topo -m` shows the buses."
        )
        yield Finding("warning", text, fix)
    else:
        yield Finding("ok", text)
    if None in ports:
        question = questions[ports.index(None)]
        why = question.exception() if question.done() else "it did not answer in time"
        text = f"the links are unknown, so the cost model takes the data sheet's: {why}"
        if torch.version.hip:
            fix, command = (
                "Install AMD SMI's Python package.",
                "pip install /opt/rocm/share/amd_smi",
            )
        else:
            fix = "A container needs the driver's NVML."
            command = "docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility ..."
        yield Finding("warning" if len(gpus) > 1 else "note", text, fix, command)
