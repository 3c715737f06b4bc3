"""For the tests' scripts: stand-ins for a GPU, with the behaviour of the real driver and of torch's late start."""

import ctypes

DRIVER = """
    #include <unistd.h>
    static int owner, error;
    static int state(void) { return owner == getpid() ? error : 3; }
    int cuInit(unsigned flags) { if (!owner) owner = getpid(); return state(); }
    int cuDeviceGetCount(int *count) { *count = 1; return owner == getpid() ? 0 : 3; }
    int cuCtxSynchronize(void) { return state(); }
    void failAssert(void) { error = 710; }
"""


def driver():
    return ctypes.CDLL("./libcuda.so.1")


def compute(value, *, bad=False):
    """Fail in a child that was forked after the start, and ever after a bad call."""
    driver().cuInit(0)
    if bad:
        driver().failAssert()
    if code := driver().cuCtxSynchronize():
        raise RuntimeError(f"CUDA error {code}")
    return value


def draw():
    """Start torch's CUDA by its own code, with a generator on the CPU for that of the GPU, and draw from it."""
    import torch

    if not torch.cuda.is_initialized():
        generator = torch.Generator()
        generator.seed()
        torch._C._cuda_getDeviceCount = torch.cuda.random.device_count = lambda: 1
        torch._C._cuda_init = lambda: setattr(torch.cuda, "default_generators", (generator,))
        torch.cuda._cudart = object()
        torch.cuda._queued_calls.clear()
        torch.cuda.init()
    return torch.rand(1, generator=torch.cuda.default_generators[0]).item()
