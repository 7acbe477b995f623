"""What one run measures. Plain values only, so that it can travel to the ranks as JSON."""

from dataclasses import dataclass

# The name on the command line, and the function that it times.
COLLECTIVES = {
    "all-reduce": "all_reduce",
    "reduce-scatter": "reduce_scatter",
    "all-gather": "all_gather",
    "all-to-all": "all_to_all",
    "broadcast": "broadcast",
}
FUSIONS = {
    "fused-norm": "reduce_scatter_rmsnorm",
    "all-reduce-norm": "all_reduce_rmsnorm",
    "all-gather-quant": "all_gather_quant",
}
MATMULS = {
    "all-gather-matmul": "all_gather_matmul",
    "matmul-reduce-scatter": "matmul_reduce_scatter",
}
TUNABLE = FUSIONS | COLLECTIVES
OPERATIONS = TUNABLE | {
    name: name for name in ("all-reduce-quant", "barrier", "quantize", "dequantize")
}
OPERATIONS |= {"shared-expert": "shared_expert", "dispatch-combine": "dispatch", "moe": "moe"}
OPERATIONS |= MATMULS
TABLES = TUNABLE | MATMULS | {"all-reduce-quant": "all_reduce_quant"}
"""Those with algorithms, and their names in the table of operations."""
DECODE_STEP = "decode-step"  # a model, which runs through torch.distributed
SOAK = "soak"  # checks, and times nothing
ENGINE = "engine"  # a whole server, with options of its own
FLAWS = ("no-entry-barrier", "no-exit-barrier")

# In the order they run: those most likely to hang come last.
PEERS = ("pytorch", "bare-gemm", "gloo", "nccl", "torch-symm", "nccl-registered", "flashinfer")


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a choice to the operation or the device."""

    operations: list[str]
    tuning: bool = False

    min_bytes: int | None = None
    max_bytes: int | None = None
    factor: int = 4
    rows: list[int] | None = None
    hidden: int = 7168
    dtype: str = "bfloat16"
    reduction: str = "sum"
    quant: str | None = None
    experts: int | None = None
    top_k: int = 8
    shared_experts: int = 1
    intermediate: int | None = None
    weights: str | None = None

    algorithm: str | None = None
    backend: bool = False
    peers: list[str] | None = None

    calls: int | None = None
    warmup: int = 1
    replays: int = 5
    check: bool = True
    rotate: bool = True

    total_calls: int | None = None
    seed: int = 0
    flaw: str | None = None

    device: str | None = None
    timeout: float = 120.0
    json: str | None = None
    plot: str | None = None
