"""What to do next, for the errors that are raised in several places."""

DIED = "Read the dead rank's output. If it has none, it may have been killed for lack of memory."
LATE = "See what the late rank did last. If it is only slow, raise the timeout."
DISAGREE = "Make the same calls in the same order on all ranks, with the same shapes and options."
SIZES = "Each rank's recv_sizes must be what its peers' send_sizes give it: exchange them first."
LEFT = "That rank's own traceback shows the cause."
NO_GPU = "Check CUDA_VISIBLE_DEVICES, and that this PyTorch is built for your GPUs."

CLOSED = "this context is closed: make a new one, or keep the call inside its `with` block"
ABSENT = "check that every rank has started, and makes its contexts in the same order"
NO_MEMORY = "lower heap_size, make the context earlier, or call torch.cuda.empty_cache() first"
DOCTOR = "run `symfuse doctor` to check this machine"
