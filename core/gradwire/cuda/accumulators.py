"""How each reduction and scan combines values in CUDA C. Threads may regroup them."""

from gradwire.cuda.instructions import TYPES, wrapping_type
from gradwire.dtypes import FLOAT64, widest
from gradwire.lowering.kernels import Kernel, Store
from gradwire.primitives.movement import LONG_SUM

THREADS = 256  # In a block.
STATE_BYTES = 16  # The largest accumulator's.

ACCUMULATORS = """
template <class T> struct Sum {
  T total;
  static Sum none() { return {0}; }
  static Sum of(T x) { return {x}; }
  Sum then(Sum later) { return {T(total + later.total)}; }
  T result() { return total; }
};
// Carries each addition's rounding error along.
struct CompensatedSum {
  double total, error;
  static CompensatedSum none() { return {0, 0}; }
  static CompensatedSum of(double x) { return {x, 0}; }
  CompensatedSum then(CompensatedSum later) {
    const double sum = total + later.total, share = sum - total;
    return {sum, error + later.error + ((total - (sum - share)) + (later.total - share))};
  }
  double result() { return error == error ? total + error : total; }
};
template <class T> struct Product {
  T total;
  static Product none() { return {1}; }
  static Product of(T x) { return {x}; }
  Product then(Product later) { return {T(total * later.total)}; }
  T result() { return total; }
};
// Composes the maps y -> factor * y + total.
template <class T> struct Recurrence {
  T factor, total;
  static Recurrence none() { return {1, 0}; }
  static Recurrence of(T factor, T term) { return {factor, term}; }
  Recurrence then(Recurrence later) {
    // An untouched zero must not meet a partial product that has overflowed.
    const bool untouched = total == 0 && 1 / later.factor == 0;
    return {factor * later.factor, (untouched ? 0 : later.factor * total) + later.total};
  }
  T result() { return total; }
};
template <class T, bool is_max> struct Extreme {
  T best;
  bool is_set;
  static Extreme none() { return {0, false}; }
  static Extreme of(T x) { return {x, true}; }
  Extreme then(Extreme later) {
    if (!is_set || !later.is_set) return is_set ? *this : later;
    return {is_max ? maximum(best, later.best) : minimum(best, later.best), true};
  }
  T result() { return best; }
};
// Lane 0 gets the total of its lanes, which lie `apart` threads from each other.
template <class A> A joined(A mine, int lane, int lanes, int apart) {
  __shared__ A all[THREADS];
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) all[threadIdx.x] = mine;
    __syncthreads();
    if (lane < half) mine = mine.then(all[threadIdx.x + half * apart]);
  }
  __syncthreads();
  return mine;
}
""".replace("THREADS", str(THREADS))


def accumulator_for(kernel: Kernel, store: Store, count: int) -> str:
    """Floats add up and multiply in float64, as they do in the interpreter."""
    dtype = kernel.body[store.args[0]].dtype
    wide = wrapping_type(widest(dtype))
    if store.combine == "sum" and dtype == FLOAT64 and count > LONG_SUM:
        return "CompensatedSum"
    return {
        "sum": f"Sum<{wide}>",
        "cumsum": f"Sum<{wide}>",
        "dot": f"Sum<{wrapping_type(dtype)}>",
        "prod": f"Product<{wide}>",
        "cumprod": f"Product<{wide}>",
        "recurrence": f"Recurrence<{wide}>",
        "max": f"Extreme<{TYPES[dtype]}, true>",
        "min": f"Extreme<{TYPES[dtype]}, false>",
    }[store.combine]
