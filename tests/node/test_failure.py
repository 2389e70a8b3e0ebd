"""What the end of a log says of a failure."""

import pytest

from dunscaith.node.failure import LONG_TAIL, read_failure

pytestmark = pytest.mark.timeout(120)

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
TORCH = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
FRAME = "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (in libc10.so)\n"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1"
SUMMARY = (
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    "Root Cause (first observed failure):\n[0]:\n  rank      : 1 (local_rank: 1)\n  exitcode  : 1"
)
OUT_OF_MEMORY = [
    TORCH,
    f"[default3]:[rank3]: {TORCH}",
    "torch.OutOfMemoryError: XPU out of memory. Tried to allocate 2.00 GiB",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
    "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "RuntimeError: cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate`",
    "RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED",
    "RuntimeError: miopenStatusAllocFailed",
    "RuntimeError: rocblas_status_memory_error",
    "RuntimeError: HIP error: hipErrorOutOfMemory",
    "RuntimeError: Triton Error [CUDA]: out of memory",
    "torch.AcceleratorError: CUDA error: out of memory\nCUDA kernel errors might be reported later",
    "numba.cuda.cudadrv.driver.CudaAPIError: [2] Call results in CUDA_ERROR_OUT_OF_MEMORY",
    "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes",
    "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to "
    "allocate 8589934592 bytes.",
    "ValueError: RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 4.0G",
    "tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error:\n\n"
    "Detected at node dense\nOOM when allocating tensor with shape[8192,8192]",
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:317, unhandled cuda error\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
    "Cuda failure 2 'out of memory'",
    "RuntimeError: CUDA error: out of memory\n"
    f"Exception raised from c10_cuda_check_implementation at CUDAException.cpp:43:\n{FRAME * 200}",
    "terminate called after throwing an instance of 'c10::Error'\n"
    "  what():  CUDA error: out of memory",
    f"{TORCH}\n{TRACEBACK}subprocess.CalledProcessError: Command returned non-zero exit status 1.",
    f"{TORCH}\n{TRACEBACK}{PEER}\n{TRACEBACK}{SUMMARY}",
]
OTHER = [
    "google.api_core.exceptions.ResourceExhausted: 429 RESOURCE_EXHAUSTED: Quota exceeded",
    "RuntimeError: 429 RESOURCE_EXHAUSTED: Quota exceeded while allocating a bucket",
    "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
    "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "RuntimeError: CUDA error: an illegal memory access was encountered",
    "MemoryError",
    f"{TORCH}\nhalving the batch\n{TRACEBACK}ValueError: loss is NaN",
    f"{TORCH}\nhalving the batch\n{TRACEBACK}KeyboardInterruptError",
    f"{TORCH}\nhalving the batch\n{TRACEBACK}{PEER}",
    "WARNING: CUDA out of memory, halving the batch",
]


def read(text, code=1):
    return read_failure("n1", "", 0, code, "", "log", text[-LONG_TAIL:])


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=lambda text: text[:60])
def test_these_are_a_gpus_memory(error):
    found = read(f"{TRACEBACK}{error}\n")
    assert (found["gpuOutOfMemory"], found["followsPeer"]) == (True, False)
    assert not read(f"{TRACEBACK}{error}\n", code=3)["gpuOutOfMemory"]


@pytest.mark.parametrize("error", OTHER, ids=lambda text: text[-60:])
def test_these_are_not(error):
    assert not read(f"{TRACEBACK}{error}\n")["gpuOutOfMemory"]


@pytest.mark.parametrize("piece", ["a", "[a]: ", " ", "\n", "Error: CUDA ", "Error\n", "cu_"])
def test_a_log_that_repeats_itself_is_read_to_its_end(piece):
    assert not read(piece * LONG_TAIL)["gpuOutOfMemory"]
