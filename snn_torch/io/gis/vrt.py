"""GDAL's virtual rasters, with local sources only.

A VRT can name URLs, other datasets and Python code in many elements and attributes. So GDAL never gets the file: it
gets a copy that has only permitted elements, and in which each source is a mounted local file with a fixed driver.
"""

import re
import weakref
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4
from xml.etree import ElementTree

from snn_torch.io import gdal
from snn_torch.io.checks import InvalidInputError, wrap_decoder_errors
from snn_torch.io.contents import ReadOptions
from snn_torch.io.gis import envi, envi_files
from snn_torch.io.gis.dataset import read_dataset
from snn_torch.io.raster import Raster

_DRIVERS = {
    **dict.fromkeys([".tif", ".tiff", ".btf"], "GTiff"),
    **dict.fromkeys([".jp2", ".j2k"], "JP2OpenJPEG"),
    **dict.fromkeys([".jpg", ".jpeg"], "JPEG"),
    **dict.fromkeys(["", *envi_files.DATA_SUFFIXES], "ENVI"),
    ".png": "PNG",
}
_MAX_DEPTH = 8
# In lower case, because GDAL ignores case. It also accepts an attribute in place of an element.
_SOURCE_ELEMENTS = {"sourcefilename", "sourcedataset"}
_CRS_NAMES = {"srs", "sourcesrs", "targetsrs", "projection"}
_IGNORED_ELEMENTS = {"metadata", "overview", "overviewlist", "histograms", "categorynames", "gdalrasterattributetable"}
_PERMITTED_ELEMENTS = re.compile(
    "vrtdataset|vrtrasterband|maskband|geotransform|gcplist|gcp|description|unittype|offset|scale|colorinterp"
    "|colortable|entry|(hide)?nodatavalue|(simple|complex|averaged|nodatafrommask)source|source(band|properties)"
    "|(src|dst)rect|nodata|usemaskband|maskvaluethreshold|remappedvalue|scale(offset|ratio)|exponent|lut|clip"
    "|(src|dst)(min|max)|colortablecomponent|pixelfunctiontype|sourcetransfertype|skipnoncontributingsources"
    "|block[xy]size|gdalwarpoptions|warpmemorylimit|resamplealg|workingdatatype|option|transformer|maxerror"
    "|(approx|base|genimgproj|reproject|reprojection)transformer|(src|dst)(inv)?geotransform|options|bandlist"
    "|bandmapping|(src|dst)nodata(real|imag)|(src|dst)alphaband|cutline|srcovrlevel"
)
_PERMITTED_ATTRIBUTES = re.compile(
    "raster[xy]size|block[xy]size|datatype|band|subclass|relativetovrt|shared|resampling|[xy](off|size)|c[1-4]"
    "|dataaxistosrsaxismapping|coordinateepoch|projection|id|info|pixel|line|[xyz]|name|key|src|dst"
)
_PERMITTED_SUBCLASSES = re.compile("vrt(sourced|derived|warped)rasterband|vrtwarpeddataset")
_PERMITTED_OPTIONS = re.compile(
    "init_dest|error_out_if_empty_source_window|unified_src_nodata|num_threads|center_long|area_of_interest"
    "|sample_(grid|steps)|source_extra|[xy]scale|cutline_all_touched|skip_nosource|optimize_size"
)
_INLINE_CRS = re.compile(r"\s*(\w+\[|\+proj=|EPSG:\d+\s*$|$)")
_VIRTUAL_NAME = re.compile(r"[/\\](vsi|[/\\])|\w{2,}:|<")  # GDAL's file systems, UNC paths, URLs and inline XML


class _MountedVrt:
    """The checked copy of a VRT, and the links to its sources. They exist as long as this object."""

    def __init__(self, path: Path) -> None:
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)
        self._names: dict[Path, str] = {}
        self.source_paths: list[Path] = []
        self._name = self._mount_vrt(path, 0)

    def open_dataset(self) -> gdal.DatasetContext:
        return gdal.open_by_name(self._name, "VRT")

    def _mount_vrt(self, path: Path, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise InvalidInputError(f"its VRT sources form a cycle, or are nested more than {_MAX_DEPTH} deep")
        with wrap_decoder_errors("a VRT"):
            root = ElementTree.parse(path).getroot()
        for element in root.iter():  # this does not visit the children that are removed here
            element[:] = [child for child in element if child.tag.lower() not in _IGNORED_ELEMENTS]
            _check_element(element)
            if element.tag.lower() in _SOURCE_ELEMENTS:
                source = _resolve_source(element, path.parent)
                if source not in self._names:
                    self._names[source] = self._mount_source(source, depth)
                element.attrib, element.text = {"relativeToVRT": "0"}, self._names[source]
        content = ElementTree.tostring(root, "utf-8")
        return gdal.create_memory_file(self._stack, uuid4().hex, "checked.vrt", content)

    def _mount_source(self, path: Path, depth: int) -> str:
        self.source_paths.append(path)
        if path.suffix.lower() == ".vrt":
            return self._mount_vrt(path, depth + 1)
        if (driver := _DRIVERS.get(path.suffix.lower())) is None:
            raise InvalidInputError(f"its source {path} is not a TIFF, JPEG 2000, ENVI, PNG, JPEG or VRT file")
        list_sidecars = {"GTiff": gdal.list_tiff_sidecars, "ENVI": envi.list_sidecars}.get(driver, gdal.list_sidecars)
        sidecars = list_sidecars(path)
        self.source_paths += filter(Path.is_file, sidecars)
        open_options = "&oo=GEOREF_SOURCES=PAM" if driver == "GTiff" else ""  # the CRS in the tags is not checked
        return f"vrt://{gdal.mount_file(self._stack, path, sidecars)}?if={driver}{open_options}"


def _check_element(element: ElementTree.Element) -> None:
    tag, attributes = element.tag.lower(), [(key.lower(), value) for key, value in element.items()]
    is_leaf = tag in _SOURCE_ELEMENTS | _CRS_NAMES
    is_permitted = not len(element) if is_leaf else _PERMITTED_ELEMENTS.fullmatch(tag)
    unsupported = [] if is_permitted else [f"<{element.tag}>"]
    for key, value in attributes:
        permitted_values = _PERMITTED_SUBCLASSES if key == "subclass" else None
        if tag == "option" and key in ("name", "key"):
            permitted_values = _PERMITTED_OPTIONS
        if not _PERMITTED_ATTRIBUTES.fullmatch(key) or (
            permitted_values and not permitted_values.fullmatch(value.lower())
        ):
            unsupported.append(f'{key}="{value}"')
    if unsupported:
        raise InvalidInputError(f"{unsupported[0]} is not supported in a VRT: convert it with gdal_translate")
    for name, text in [(tag, element.text or ""), *attributes]:
        if name in _CRS_NAMES:
            gdal.check_crs_text(text)
            if not _INLINE_CRS.match(text):
                raise InvalidInputError(f"its CRS {text[:80]!r} is not WKT, a PROJ string or an EPSG code")


def _resolve_source(element: ElementTree.Element, directory: Path) -> Path:
    name = (element.text or "").strip()
    if _VIRTUAL_NAME.match(name):
        raise InvalidInputError(f"its source {name[:200]} is not a local file, and is not opened")
    is_relative = any(key.lower() == "relativetovrt" and value != "0" for key, value in element.items())
    path = (directory / name if is_relative else Path(name)).absolute()
    if not path.is_file():
        raise InvalidInputError(f"its source {path} does not exist")
    return path


def read_vrt(path: Path, options: ReadOptions) -> Raster:
    mounted = _MountedVrt(path)
    is_slow = any(_DRIVERS.get(source.suffix.lower()) == "JP2OpenJPEG" for source in mounted.source_paths)
    raster = read_dataset(mounted.open_dataset, options, is_slow)
    raster.sidecar_paths = mounted.source_paths
    return raster
