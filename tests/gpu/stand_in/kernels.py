"""Builds CUDA source with g++, and runs its threads one after another on the host."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from gradwire.cuda.instructions import MATH

# Undefined behaviour, which NVRTC could exploit where g++ does not, ends the process.
COMPILER = (
    "g++ -x c++ - -std=c++17 -shared -fPIC -w -ffp-contract=off -U_FORTIFY_SOURCE -pipe"
    " -fsanitize=signed-integer-overflow,float-cast-overflow,integer-divide-by-zero,alignment"
    " -fsanitize-undefined-trap-on-error"
).split()

# Each thread of a block is a fibre, which gives way at a barrier. They take turns in both orders,
# so that a missing barrier shows. The cuBLAS prototypes are those of cublas_api.h.
RUNTIME = """
#include <setjmp.h>
#include <ucontext.h>
struct Dim { unsigned x, y; } threadIdx, blockIdx;
static jmp_buf scheduler, fibres[256];
static char stacks[256][1 << 16];
static void (*kernel)(void**);
static void** arguments;
static int finished;
void __syncthreads() { if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1); }
static void fibre() { for (;; finished++) { __syncthreads(); kernel(arguments); } }
static void resume() { if (!_setjmp(scheduler)) _longjmp(fibres[threadIdx.x], 1); }
static void start() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&context, fibre, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}
extern "C" {
void start_fibres() { for (threadIdx.x = 0; threadIdx.x < 256; threadIdx.x++) start(); }
int launch(void (*function)(void**), void** given, int x, int y, int threads, int has_barrier) {
  static int backward;
  kernel = function, arguments = given;
  for (int block = x * y - 1; block >= 0; block--) {
    blockIdx = {unsigned(block % x), unsigned(block / x)};
    backward ^= 1;
    for (finished = 0; !finished;) {
      for (int n = 0; n < threads; n++) {
        threadIdx.x = backward ? threads - 1 - n : n;
        if (has_barrier) resume(); else kernel(arguments), finished++;
      }
    }
    if (finished != threads) return 1;
  }
  return 0;
}
int (*on_gemm)(long long*);
int cublasCreate_v2(long long** handle) { *handle = new long long[2](); return 0; }
int cublasSetStream_v2(long long* handle, long long stream) {
  handle[0] = stream, handle[1] = 0;
  return 0;
}
int cublasSetWorkspace_v2(long long* handle, long long workspace, unsigned long size) {
  handle[1] = workspace;
  return 0;
}
int cublasGemmStridedBatchedEx(
    long long* handle, int transa, int transb, int m, int n, int k, long long alpha,
    long long A, int Atype, int lda, long long strideA,
    long long B, int Btype, int ldb, long long strideB, long long beta,
    long long C, int Ctype, int ldc, long long strideC, int batchCount, int computeType, int algo) {
  long long all[] = {handle[0], handle[1], transa, transb, m, n, k, alpha, beta, batchCount,
                     computeType, algo, A, Atype, lda, strideA, B, Btype, ldb, strideB,
                     C, Ctype, ldc, strideC};
  return on_gemm(all);
}
}
"""
SHIM = """
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#ifdef __aarch64__
#define _Float16 __fp16
#endif
extern struct Dim { unsigned x, y; } threadIdx, blockIdx;
void __syncthreads();
struct Pointer { void* to; template <class T> operator T*() { return (T*)to; } };
""" + "".join(f"#define {f}{s} __builtin_{f}{s}\n" for f in MATH.values() for s in ("", "f"))
PTX = {
    "cvt.f32.f16": "y = __builtin_bit_cast(_Float16, x);",
    "cvt.rn.f16.f32": "y = __builtin_bit_cast(unsigned short, (_Float16)x);",
    "cvt.rn.f16.f64": "y = __builtin_bit_cast(unsigned short, (_Float16)x);",
}


def build(source, *flags, mode=ctypes.DEFAULT_MODE):
    with tempfile.TemporaryDirectory() as folder:
        # The loader takes a path that it has seen before for the same library.
        path = Path(folder) / f"{hash(source):x}.so"
        subprocess.run([*COMPILER, *flags, "-o", path], input=source, text=True, check=True)
        return ctypes.CDLL(path, mode)


@functools.cache
def runtime():
    library = build(RUNTIME, "-O1", mode=ctypes.RTLD_GLOBAL)
    library.start_fibres()
    return library


class HostKernel:
    def __init__(self, library, name, count, has_barrier):
        self.function, self.count, self.has_barrier = library[f"call_{name}"], count, has_barrier

    def run(self, grid, threads, pointers):
        given = (ctypes.c_void_p * self.count)(*pointers)
        failed = runtime().launch(self.function, given, *grid, threads, self.has_barrier)
        assert not failed, "some threads of a block ended while others waited at a barrier"


def host_kernels(source):
    """Give each kernel of some CUDA source, by name."""
    runtime()
    source = re.sub(r'asm\("(\S+) .*?\);(?= return)', lambda found: PTX[found[1]], source)
    kernels, callers = {}, []
    for text in source.split("__global__")[1:]:
        name, parameters = re.search(r"(kernel\d+)\((.*?)\)", text).groups()
        kernels[name] = (parameters.count(",") + 1, "joined(" in text)
        given = ", ".join(f"p[{n}]" for n in range(kernels[name][0]))
        callers.append(f'extern "C" void call_{name}(Pointer* p) {{ {name}({given}); }}')
    library = build("\n".join([SHIM, source, *callers]), "-O0")
    return {name: HostKernel(library, name, *facts) for name, facts in kernels.items()}
