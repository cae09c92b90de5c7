"""Machine code from Python: an LLVM IR builder, the compiler and the loader."""
