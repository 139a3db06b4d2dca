"""What changes an image's values between reading and clustering: a photo's units, its brightness and its bias."""

from dataclasses import replace
from functools import partial

import numpy as np

from snn_torch.cli.brightness import BrightnessMatcher, describe_maps, match_time_points, read_dtype, read_valid_pixels
from snn_torch.cli.formatting import format_range
from snn_torch.cli.launch import Config, get_flag
from snn_torch.io.contents import Box
from snn_torch.io.raster import SPATIAL_AXES, Pixels, Raster
from snn_torch.io.tables.source import TableSource
from snn_torch.io.windows import read_windows
from snn_torch.kernels.dispatch import choose_device
from snn_torch.predictor import Predictor
from snn_torch.sampling.arrays import convert_to_tensor
from snn_torch.sampling.input_image import InputImage
from snn_torch.segmentation.bias import BiasField, check_cluster_count, learn_bias
from snn_torch.segmentation.frames import BrightnessMap

_TRAIN_OPTIONS: Config = {"match_brightness": "auto", "bias_correction": False, "joint": True}  # snn-train lacks them


class Corrections:
    """`predictor` is a saved model that is to be applied, and `matcher` implements `match_brightness=true`."""

    def __init__(self, config: Config) -> None:
        self._config = config = _TRAIN_OPTIONS | config
        if not isinstance(mode := config["match_brightness"], bool) and mode != "auto":
            raise ValueError(f"match_brightness must be true, false or auto; got {mode!r}")
        self._corrects_bias = get_flag(config, "bias_correction")
        if self._corrects_bias and not config.get("model"):
            check_cluster_count(config["clusters"])
        self.predictor: Predictor | None = None
        self.matcher: BrightnessMatcher | None = None
        self._first_network: Predictor | None = None  # of a joint fit
        self._fields: dict[tuple[str, ...], BiasField] = {}  # of a joint fit, which reads each file twice

    def correct_source(self, source: Raster | TableSource, files: tuple[str, ...]) -> Raster | TableSource:
        source = self.convert_photo(source)
        if self.matcher:
            source = self.matcher.match_source(source, files)
        if not isinstance(source, Raster) or not source.is_image:
            if self._corrects_bias:
                raise ValueError("a table has no bias field: leave out bias_correction")
            return source
        if self._corrects_bias:  # it also matches the frames
            return _apply_field(source, self._fields.get(files) or self._learn_field(source, files))
        return match_time_points(source) if self._config["match_brightness"] == "auto" else source

    def convert_photo(self, source: Raster | TableSource) -> Raster | TableSource:
        """As in `segment`, floats from 0 to 1 are learnt as an 8-bit photo, and a photo takes its model's units."""
        if not isinstance(source, Raster) or not source.is_image or len(source.names) != 3:
            return source
        if self.predictor:
            white = self.predictor.model.white
        else:
            is_measurement = source.has_names or source.is_georeferenced or source.georeference or "Z" in source.axes
            uses_lab = self._config["colour"] in ("auto", "lab") and not self._config["terms"]
            white = 255 if uses_lab and not is_measurement else None
        if white == 1 and read_dtype(source) == np.uint8:
            return _convert_white(source, 1, "divided by 255, as the model takes floats from 0 to 1")
        if white == 255 and not source.white and _is_float_photo(source):
            return _convert_white(source, 255, "floats from 0 to 1, read as an 8-bit photo: centres are from 0 to 255")
        return source

    def _learn_field(self, raster: Raster, files: tuple[str, ...]) -> BiasField:
        config, target = self._config, self.predictor or self._first_network
        if target and len(raster.names) != target.model.feature_count:
            raise ValueError(f"it has {len(raster.names)} bands, but the first file has {target.model.feature_count}")
        frame_shape = [
            size for size, letter in zip(raster.shape, raster.axes, strict=True) if letter not in SPATIAL_AXES
        ]
        field, network = learn_bias(
            partial(read_valid_pixels, raster),
            frame_shape,
            raster.select_spatial(raster.shape),
            target or config["clusters"],
            config["seed"],
            choose_device(config["device"]),
        )
        if config["joint"]:
            self._first_network, self._fields[files] = network, field
        return field


def _is_float_photo(raster: Raster) -> bool:
    parts = (window.padded for window in read_windows(raster, "scanning"))
    return read_dtype(raster).kind == "f" and all(InputImage(part.values, part.mask).is_float_photo for part in parts)


def _convert_white(raster: Raster, white: int, note: str) -> Raster:
    def read_converted(box: Box) -> Pixels:
        pixels = InputImage(*raster.read(box)).convert_photo(to_8_bit=white == 255).get_pixels()
        return pixels.values.numpy(), None if pixels.valid is None else pixels.valid.numpy()

    pixel_bytes = raster.pixel_bytes + 24  # two copies in float32
    return replace(raster, read=read_converted, white=white, pixel_bytes=pixel_bytes, notes=[*raster.notes, note])


def _apply_field(raster: Raster, field: BiasField) -> Raster:
    order = sorted(range(len(raster.axes)), key=lambda axis: raster.axes[axis] in SPATIAL_AXES)  # frames first

    def read_corrected(box: Box) -> Pixels:
        values, mask = raster.read(box)
        ordered = convert_to_tensor(values.transpose(*order, -1))
        corrected = field.correct_values(ordered, tuple(box[axis] for axis in order))
        return corrected.numpy().transpose(*np.argsort(order), -1), mask

    note = f"bias corrected: a smooth gain of {format_range(np.round(field.gain_range, 2))} is divided out"
    if field.gains.ndim > 1:
        frame_map = BrightnessMap(field.gains.flatten().cpu().numpy(), field.offsets.flatten().cpu().numpy())
        note += f"; frames are matched by {describe_maps([frame_map])}"
    return replace(raster, read=read_corrected, pixel_bytes=2 * raster.pixel_bytes, notes=[*raster.notes, note])
