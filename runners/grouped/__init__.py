"""The grouped GEMM of mixture-of-experts layers: operands, reference and backends."""
