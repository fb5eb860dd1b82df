"""A stand-in for TensorRT-LLM, written for these tests. It is not TensorRT-LLM.

It has the autotuner and the NVFP4 op of the 1.2 line, or of the 2026 development line if
STAND_IN_LINE is "2026" when it is imported.
"""

import os

IS_2026_LINE = os.environ.get("STAND_IN_LINE") == "2026"
__version__ = "stand-in-2026" if IS_2026_LINE else "stand-in-1.2"
