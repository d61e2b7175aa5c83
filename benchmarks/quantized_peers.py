"""The int8 builds of ONNX Runtime and OpenVINO, each made as its manual advises for that kind of model."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers import import_onnx_runtime, import_openvino

Calls = Sequence[Sequence[np.ndarray]]


def onnx_runtime_packages(program: Any, calls: Calls, is_text: bool, stem: Path) -> Iterator[tuple[str, Path]]:
    """Text models find their scales in each call, and image models are calibrated.

    Without VNNI its kernel saturates, for which the manual offers weights of 7 bits. Both builds are given.
    """
    import_onnx_runtime()
    import onnx
    from onnxruntime import quantization as q

    source = Path(f"{stem}.onnx")
    if not source.exists():
        model = torch.onnx.export(program, (), dynamo=True, verbose=False).model_proto
        del model.graph.value_info[:]  # the quantiser infers shapes again, and refuses those of transposed weights
        onnx.save(model, source)
    names = [port.name for port in onnx.load(source).graph.input]

    class Reader(q.CalibrationDataReader):
        def __init__(self) -> None:
            self._calls = iter(calls)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next((dict(zip(names, call)) for call in self._calls), None)

    for bits in (8, 7):
        path = Path(f"{stem}-{bits}.onnx")
        options = {"per_channel": True, "reduce_range": bits == 7, "weight_type": q.QuantType.QInt8}
        if not path.exists() and is_text:
            q.quantize_dynamic(source, path, **options)
        elif not path.exists():
            q.quantize_static(source, path, Reader(), activation_type=q.QuantType.QUInt8, **options)
        yield f"onnxruntime, {bits} bits", path


def openvino_packages(program: Any, calls: Calls, is_text: bool, stem: Path) -> Iterator[tuple[str, Path]]:
    """NNCF's calibrated quantisation, which for transformers includes SmoothQuant."""
    openvino, path = import_openvino(), Path(f"{stem}.xml")
    if not path.exists():
        os.environ["NNCF_CI"] = "1"  # turns its telemetry off
        import nncf

        model = openvino.convert_model(program)
        model.reshape({k: list(array.shape) for k, array in enumerate(calls[0])})
        kind = nncf.ModelType.TRANSFORMER if is_text else None
        quantized = nncf.quantize(model, nncf.Dataset(calls, tuple), model_type=kind, subset_size=len(calls))
        openvino.save_model(quantized, path, compress_to_fp16=False)
    yield "openvino", path
