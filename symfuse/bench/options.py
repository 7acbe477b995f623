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
    "matmul-all-reduce": "matmul_all_reduce",
}
PLAIN = FUSIONS | COLLECTIVES
MATMUL_SUM = "matmul-all-reduce"
TUNABLE = PLAIN | {MATMUL_SUM: MATMULS[MATMUL_SUM]}
"""The last only by name, since its times depend on the model's sizes."""
OPERATIONS = TUNABLE | {
    name: name for name in ("all-reduce-quant", "barrier", "quantize", "dequantize")
}
OPERATIONS |= {"shared-expert": "shared_expert", "dispatch-combine": "dispatch", "moe": "moe"}
MOE_NORM = "moe-all-reduce-norm"
FORCEABLE = TUNABLE | MATMULS | {MOE_NORM: "moe_all_reduce_rmsnorm"}
"""Those that take `--algorithm`."""
NORM_GRADS = ("fused-norm-grad", "all-reduce-norm-grad")
OPERATIONS |= FORCEABLE | {name: name for name in NORM_GRADS}
TABLES = FORCEABLE | {"all-reduce-quant": "all_reduce_quant"}
"""Those with algorithms, and their names in the table of operations."""
DECODE_STEP = "decode-step"  # a model, which runs through torch.distributed
ROW_PARALLEL = "row-parallel"  # one layer, by hand and as such a model
DDP_STEP, FSDP_STEP, SEQUENCE_PARALLEL_STEP = "ddp-step", "fsdp-step", "sequence-parallel-step"
TRAINING_STEPS = (DDP_STEP, FSDP_STEP, SEQUENCE_PARALLEL_STEP)
MOE_LAYER = "moe-layer"  # a model's routed experts, on one rank
SOAK = "soak"  # checks, and times nothing
ENGINE = "engine"  # a whole server, with options of its own
FLAWS = ("no-entry-barrier", "no-exit-barrier")

# In the order they run: those most likely to hang come last.
# vLLM changes Inductor's settings when it is imported, so it follows those that compile.
PEERS = (
    *("unfused", "pytorch", "bare-gemm", "gloo", "nccl", "torch-symm", "nccl-registered"),
    *("vllm", "deepgemm", "flashinfer"),
)
WITH_A_LIMIT_OF_SMS = ("nccl", "nccl-registered", "gloo")  # The last one uses none.

ALL = "all"  # in the place of one of these
FLOATS = ("bfloat16", "float16", "float32")
DTYPES = (*FLOATS, "float64", "int8", "uint8", "int32", "int64")
REDUCTIONS = ("sum", "avg", "min", "max")
ROUTINGS = ("uniform", "skewed")
LAYOUTS = ("padded", "packed")
EVERY_ROOT = -1

SUMS_OF_A_GEMM = ("all-reduce", "all-reduce-norm", "fused-norm")
OVER_RANKS = ("rank 0", "the mean rank", "the fastest rank", "the slowest rank")
"""Whose time counts, by nccl-tests' numbers."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a choice to the operation or the device."""

    operations: list[str]
    tuning: bool = False
    quick: bool = False

    min_bytes: int | None = None
    max_bytes: int | None = None
    factor: int = 4
    step_bytes: int | None = None
    """In the place of `factor`."""
    rows: list[int] | None = None
    hidden: int = 7168
    dtype: str = "bfloat16"
    reduction: str = "sum"
    root: int = 0
    quant: str | None = None
    experts: int | None = None
    top_k: int = 8
    shared_experts: int = 1
    intermediate: int | None = None
    weights: str | None = None
    layers: list[str] | None = None
    """None is one layer, of the sizes and weights above."""
    routing: str | None = None
    layout: str | None = None
    behind_gemm: bool = False
    sms: list[int] | None = None

    algorithm: str | None = None
    backend: bool = False
    pool: bool = False
    peers: list[str] | None = None

    calls: int | None = None
    warmup: int = 1
    replays: int = 5
    cycles: int = 1
    blocking: int = 0
    over_ranks: int = 3
    check: bool = True
    rotate: bool = True

    total_calls: int | None = None
    seed: int = 0
    flaw: str | None = None

    device: str | None = None
    timeout: float = 120.0
    json: str | None = None
    plot: str | None = None

    @property
    def training(self) -> bool:
        """Training steps have a run to themselves."""
        return bool({*self.operations} & {*TRAINING_STEPS})

    def problem(self, world_size: int) -> str | None:
        """Why this cannot run on that many ranks."""
        if MOE_LAYER in self.operations and world_size > 1:
            return f"{MOE_LAYER} runs on one rank: moe is the layer across {world_size}"
        if self.root >= world_size:
            return f"-r {self.root} is no rank: the last one is {world_size - 1}"
        return None
