"""What is known of a GEMM's tactics before any timing."""
