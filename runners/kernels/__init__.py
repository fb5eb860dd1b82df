"""Our CuTe DSL kernels. Only the compiler's worker processes import these modules."""
