"""Imports ONNX Runtime and OpenVINO with their telemetry off, and loads a model in either. Imports no torch."""

import os
import sys
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

Runner = Callable[[Sequence[Any]], Any]  # from NumPy arrays to the first output

# Holds PyTorch, oneDNN, MKL, Inductor and OpenVINO to AVX2, if it is set before they load. For ONNX Runtime, which has
# no such switch, see `probes.without_avx512`.
AVX2_ENVIRONMENT = MappingProxyType(
    {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
    }
)


def import_onnx_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses its own empty stand-in
    import openvino

    return openvino


def load_onnx_runtime(package: str, threads: int) -> Runner:
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(package, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays)))[0]


def load_openvino(package: str, threads: int) -> Runner:
    """Left to itself, OpenVINO computes in bfloat16 where the processor can."""
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    model = import_openvino().Core().compile_model(package, "CPU", settings)
    if (precision := model.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != "f32":
        raise RuntimeError(f"OpenVINO computes in {precision}")
    request = model.create_infer_request()
    return lambda arrays: request.infer(list(arrays), share_inputs=True, share_outputs=True)[0]


LOADERS = MappingProxyType({"onnxruntime": load_onnx_runtime, "openvino": load_openvino})
