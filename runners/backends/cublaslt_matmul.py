"""One cuBLASLt product through nvmath's thin bindings, with its descriptors built once.

cuBLASLt is column-major, so its A is our ``b``, its B our ``a``, and its M our columns.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from nvmath.bindings import cublasLt as lt

from autotune_model.runners.backends.pieces import WORKSPACE_BYTES, Multiply, Piece
from autotune_model.runners.base import UnsupportedError
from autotune_model.runners.operands import ALIGNMENT_BYTES
from autotune_model.tactics.errors import TacticFailedError

MAX_ALGORITHMS = 16

# Values of cudaDataType, cublasComputeType_t and cublasOperation_t.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "nvfp4": 33}
_COMPUTE_32F = 68
_TRANSPOSE = 1

_Attribute = lt.MatmulDescAttribute


class Algorithm(NamedTuple):
    """All that configures one, in the order of ``cublasLtMatmulAlgoConfigAttributes_t``."""

    id: int
    tile: int
    split_k: int
    reduction: int
    swizzle: int
    custom_option: int
    stages: int
    inner_shape: int
    cluster: int


_FIELD_TYPES: list[Any] = [ctypes.c_int32] * 7 + [ctypes.c_uint16] * 2
_OpaqueAlgorithm = ctypes.c_uint64 * 8


class _Result(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", _OpaqueAlgorithm),
        ("workspace_bytes", ctypes.c_size_t),
        ("status", ctypes.c_int),
        ("unread", ctypes.c_int * 5),
    )


class Matmul:
    def __init__(
        self, gpu: int, piece: Piece, k: int, input_dtype: str, output_dtype: str, bias: bool
    ) -> None:
        self._gpu, self._handle = gpu, _handle(gpu)
        self._types = _DATA_TYPES[input_dtype], _DATA_TYPES[output_dtype]
        self._operation = self._own(
            lt.matmul_desc_create(_COMPUTE_32F, _DATA_TYPES["float32"]), lt.matmul_desc_destroy
        )
        self._layouts = [
            self._own(lt.matrix_layout_create(*layout), lt.matrix_layout_destroy)
            for layout in (
                (self._types[0], k, piece.columns, k),
                (self._types[0], k, piece.rows, k),
                (self._types[1], piece.columns, piece.rows, piece.pitch),
            )
        ]
        self._layouts.append(self._layouts[-1])  # C is D, and beta is zero.
        self._set(_Attribute.TRANSA, ctypes.c_int32(_TRANSPOSE))
        self._set(_Attribute.POINTER_MODE, ctypes.c_int32(lt.PointerMode.DEVICE))
        self._scaled = input_dtype == "nvfp4"
        if self._scaled:
            for mode in _Attribute.A_SCALE_MODE, _Attribute.B_SCALE_MODE:
                self._set(mode, ctypes.c_int32(lt.MatmulMatrixScale.VEC16_UE4M3))
        if bias:
            self._set(_Attribute.EPILOGUE, ctypes.c_int32(lt.Epilogue.BIAS))
        self._bias = bias
        self._lock = threading.Lock()  # These pointers live in the descriptor.
        # Until a launch, only their alignment is read.
        self._set_pointers(ALIGNMENT_BYTES, ALIGNMENT_BYTES, ALIGNMENT_BYTES)

    def suggestions(self) -> list[Algorithm]:
        """The library's heuristic results, its favourite first."""
        results, count = (_Result * MAX_ALGORITHMS)(), ctypes.c_int()
        try:
            lt.matmul_algo_get_heuristic(
                self._handle,
                self._operation,
                *self._layouts,
                _preference(),
                MAX_ALGORITHMS,
                ctypes.addressof(results),
                ctypes.addressof(count),
            )
        except lt.cuBLASLtError:
            return []
        return [_read(result.algorithm) for result in results[: count.value] if not result.status]

    def configure(self, algorithm: Algorithm) -> tuple[Any, int]:
        """The library's record of the algorithm, and its workspace in bytes."""
        opaque, result = _OpaqueAlgorithm(), _Result()
        address, (inputs, output) = ctypes.addressof(opaque), self._types
        types = (_COMPUTE_32F, _DATA_TYPES["float32"], inputs, inputs, output, output)
        try:
            lt.matmul_algo_init(self._handle, *types, algorithm.id, address)
            for attribute in range(1, len(algorithm)):
                value = _FIELD_TYPES[attribute](algorithm[attribute])
                lt.matmul_algo_config_set_attribute(address, attribute, *_buffer(value))
            lt.matmul_algo_check(
                self._handle, self._operation, *self._layouts, address, ctypes.addressof(result)
            )
        except lt.cuBLASLtError as error:
            raise UnsupportedError(f"cuBLASLt refuses {algorithm} here: {error}") from error
        if result.status or result.workspace_bytes > WORKSPACE_BYTES:
            raise UnsupportedError(f"{algorithm} needs {result.workspace_bytes} bytes of workspace")
        return opaque, result.workspace_bytes

    def bind(self, algorithm: Algorithm) -> Multiply:
        opaque, workspace_bytes = self.configure(algorithm)
        gpu, handle, operation = torch.device("cuda", self._gpu), self._handle, self._operation
        b_layout, a_layout, out_layout, _ = self._layouts
        kept_zero = _kept_zero(gpu)

        def multiply(*addresses: int) -> None:
            a, a_scales, b, b_scales, alpha, bias, out, stream = addresses
            zero = _new_zero(gpu) if kept_zero is None else kept_zero
            workspace = zero.new_empty(-(-workspace_bytes // 4)) if workspace_bytes else None
            with self._lock:
                self._set_pointers(a_scales, b_scales, bias)
                try:
                    lt.matmul(
                        *(handle, operation, alpha, b, b_layout, a, a_layout),
                        *(zero.data_ptr(), out, out_layout, out, out_layout),
                        ctypes.addressof(opaque),
                        0 if workspace is None else workspace.data_ptr(),
                        workspace_bytes,
                        stream,
                    )
                except lt.cuBLASLtError as error:
                    raise TacticFailedError(f"cuBLASLt did not run {algorithm}: {error}") from error

        return multiply

    def _set_pointers(self, a_scales: int, b_scales: int, bias: int) -> None:
        if self._scaled:
            self._set(_Attribute.A_SCALE_POINTER, ctypes.c_void_p(b_scales))
            self._set(_Attribute.B_SCALE_POINTER, ctypes.c_void_p(a_scales))
        if self._bias:
            self._set(_Attribute.BIAS_POINTER, ctypes.c_void_p(bias))

    def _set(self, attribute: int, value: Any) -> None:
        lt.matmul_desc_set_attribute(self._operation, attribute, *_buffer(value))

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, descriptor).atexit = False
        return descriptor


@cache
def _handle(gpu: int) -> int:
    with torch.cuda.device(gpu):
        handle: int = lt.create()
    return handle


@cache
def _preference() -> int:
    preference: int = lt.matmul_preference_create()
    attribute = lt.MatmulPreferenceAttribute
    settings: dict[int, Any] = {
        attribute.MAX_WORKSPACE_BYTES: ctypes.c_uint64(WORKSPACE_BYTES),
        # The other schemes round each slice of a split K to the output's type.
        attribute.REDUCTION_SCHEME_MASK: ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE),
    }
    for matrix in "ABCD":
        settings[attribute[f"MIN_ALIGNMENT_{matrix}_BYTES"]] = ctypes.c_uint32(ALIGNMENT_BYTES)
    for name, value in settings.items():
        lt.matmul_preference_set_attribute(preference, name, *_buffer(value))
    return preference


_zeros: dict[torch.device, torch.Tensor] = {}


def _kept_zero(gpu: torch.device) -> torch.Tensor | None:
    """Beta must be on the device if alpha is. One made in a capture belongs to that graph."""
    if gpu not in _zeros and not torch.cuda.is_current_stream_capturing():
        zero = _new_zero(gpu)
        torch.cuda.current_stream(gpu).synchronize()  # Other streams will read it.
        _zeros[gpu] = zero
    return _zeros.get(gpu)


def _new_zero(gpu: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.float32, device=gpu)


def _read(opaque: Any) -> Algorithm:
    values = [field_type() for field_type in _FIELD_TYPES]
    for attribute, value in enumerate(values):
        lt.matmul_algo_config_get_attribute(ctypes.addressof(opaque), attribute, *_buffer(value), 0)
    return Algorithm(*(value.value for value in values))


def _buffer(value: Any) -> tuple[int, int]:
    """The caller keeps ``value`` alive while the address is in use."""
    return ctypes.addressof(value), ctypes.sizeof(value)
