"""All ranks of an engine on the first GPU. NCCL allows that from 2.30 on."""

import os

VARIABLES = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # It needs multicast.
}


def repeat_the_device(arg_utils):
    create = arg_utils.EngineArgs.create_engine_config

    def create_engine_config(args, *rest, **named):
        ranks = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
        # Ranks that wait hold their SMs, and the last one's GEMMs need whole clusters of free ones.
        os.environ.setdefault("NCCL_MAX_CTAS", str(32 if ranks <= 2 else 48 // (ranks - 1)))
        if ranks > 2:
            os.environ.setdefault("SYMFUSE_PROGRAMS", str(48 // (ranks - 1)))
        args.distributed_executor_backend = "mp"  # Left to choose, it counts the GPUs.
        args._resolve_device_ids = lambda: [0] * ranks
        try:
            return create(args, *rest, **named)
        finally:
            del args._resolve_device_ids

    arg_utils.EngineArgs.create_engine_config = create_engine_config


def reach_every_peer(custom_all_reduce):
    custom_all_reduce._can_p2p = lambda rank, world_size: True
    type(custom_all_reduce.current_platform).is_fully_connected = lambda *_: True


CHANGES = {
    "vllm.engine.arg_utils": repeat_the_device,
    "vllm.distributed.device_communicators.custom_all_reduce": reach_every_peer,
}
