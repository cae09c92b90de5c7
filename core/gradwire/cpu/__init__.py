"""The CPU backend: prints kernels as vectorised LLVM IR, and calls them."""
