"""A whole predictor, with its preprocessing, as one ONNX graph."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.engine.loop import Engine
from streamcl.engine.predictor import Predictor


class _Whole(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor, self.network = predictor, predictor.network

    def forward(self, *given: Tensor) -> Tensor:
        return self.predictor.traced(*given)


def write_onnx(engine: Engine, path: Path) -> None:
    """The engine must be on a CPU, and compute in fp32."""
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    predictor, examples = (
        engine.schedule.predictor(None).for_export(),
        engine.weights.serving_network.inputs.onnx_examples(),
    )
    given = tuple(example for example, _ in examples.values())
    axes = tuple(dict.fromkeys(range(free), torch.export.Dim.AUTO) for _, free in examples.values())
    options: dict[str, Any] = {"input_names": [*examples], "output_names": [engine.target.output]}
    try:
        with predictor.network.running(training=False), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Whole(predictor).eval(), given, dynamic_shapes=(axes,), verbose=False, **options
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InvalidValueError(f"torch cannot write this backbone as ONNX: {cause}") from error
    assert program
    program.save(path)
