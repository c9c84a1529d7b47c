"""A whole predictor, with its preprocessing, as one ONNX graph."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from streamcl.core.errors import InvalidValueError
from streamcl.core.extras import import_extra
from streamcl.engine.loop import Engine
from streamcl.engine.predict import Prediction
from streamcl.networks.text import PADDING
from streamcl.samples.images import Images
from streamcl.samples.texts import Texts

#: ITU-R 601, as Pillow has it.
_LUMA = (0.299, 0.587, 0.114)


class _Whole(nn.Module):
    def __init__(self, prediction: Prediction) -> None:
        super().__init__()
        self.prediction, self.network = prediction, prediction.network


class _OfFeatures(_Whole):
    def forward(self, features: Tensor) -> Tensor:
        return self.prediction.traced(self.network.inputs.prepare(features))


class _OfTokens(_Whole):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.prediction.traced(input_ids.where(attention_mask > 0, PADDING))


class _OfImages(_Whole):
    def forward(self, images: Tensor) -> Tensor:
        """As the learner does: a larger image is reduced smoothly, and a smaller one enlarged."""
        inputs = self.network.inputs
        assert isinstance(inputs, Images)
        x, (height, width, channels) = images.permute(0, 3, 1, 2).float(), inputs.shape
        x = torch.cat([x, x, x], 1)[:, :3]  # grey, colour, or colour and alpha
        if channels == 1:
            x = (x * torch.tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        within: Any = torch.sym_min(x.shape[2], height), torch.sym_min(x.shape[3], width)
        x = interpolate(x, within, mode="bicubic", antialias=True).round().clamp(0, 255)
        x = interpolate(x, (height, width), mode="bicubic").clamp(0, 255)
        return self.prediction.traced((x - inputs.mean) / inputs.std)


def write_onnx(engine: Engine, path: Path) -> None:
    """The engine must be on a CPU, and compute in fp32."""
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx")
    prediction, inputs = engine.schedule.prediction(None), engine.inputs
    height, width, _ = inputs.shape
    examples: dict[str, Tensor]
    if isinstance(inputs, Images):
        kind: type[_Whole] = _OfImages
        examples = {"images": torch.zeros(5, height + 2, width + 4, 3, dtype=torch.uint8)}
    elif isinstance(inputs, Texts):
        ids = torch.ones(2, min(height, 6), dtype=torch.int64)
        kind, examples = _OfTokens, {"input_ids": ids, "attention_mask": ids.clone()}
    else:
        kind, examples = _OfFeatures, {"features": torch.zeros(2, height, dtype=torch.float64)}
    given, free = tuple(examples.values()), torch.export.Dim.AUTO
    axes = [dict.fromkeys(range(1 if kind is _OfFeatures else x.ndim), free) for x in given]
    output = "probabilities" if engine.schedule.target.classifies else "number"
    options: dict[str, Any] = {"input_names": list(examples), "output_names": [output]}
    try:
        with prediction.network.running(training=False), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                kind(prediction).eval(), given, dynamic_shapes=axes, verbose=False, **options
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InvalidValueError(f"torch cannot write this backbone as ONNX: {cause}") from error
    assert program
    program.save(path)
