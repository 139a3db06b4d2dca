"""From a composed config to the configuration of a fit."""

from dataclasses import replace
from typing import Any

from snn_torch.cli.launch import Config
from snn_torch.io.contents import Contents
from snn_torch.kernels.dispatch import choose_device
from snn_torch.sampling.images import check_context, resolve_image_options
from snn_torch.settings import TABLE_CODING, Coding, FitConfig
from snn_torch.settings.checks import check_choice, check_count
from snn_torch.settings.config import COLOURS, RECORD_TYPES, build_record
from snn_torch.settings.terms import add_categories, index_variables, parse_variables


def create_fit_config(config: Config, contents: Contents | None = None) -> FitConfig:
    """Checks every option, and resolves the automatic ones for `contents` if it is given."""
    options: dict[str, Any] = {}
    for name in RECORD_TYPES:
        if not isinstance(config[name], dict):
            raise ValueError(f"{name} is a group of options: set them as {name}.NAME=VALUE")
        values = {key: value for key, value in config[name].items() if (key, value) != ("narrow_width", "auto")}
        options[name] = build_record(name, values)
    check_choice("scale", config["scale"], ("auto", "feature", "shared"))
    check_choice("colour", config["colour"], ("auto", *COLOURS))
    check_context(config["context"])
    choose_device(config["device"])
    check_count("seed", config["seed"], 0)
    if not isinstance(binding := config["binding"], bool) and binding != "auto":
        raise ValueError(f"binding must be true, false or auto; got {binding!r}")
    terms = parse_variables(config["terms"])
    if contents is not None:  # by index, because the model may not store the feature names
        terms = add_categories(index_variables(terms, len(contents.names), contents.names), contents.categories)
    options |= {"terms": terms, "binding": binding}
    options |= {name: config[name] for name in ("scale", "colour") if config[name] != "auto"}
    if contents is not None and contents.is_image:
        is_photo = contents.is_photo or contents.white == 255  # a georeferenced file has no white level
        options = resolve_image_options(len(contents.names), is_photo, options)
    elif contents is not None and config["context"] not in ("auto", 0):
        raise ValueError("a table's rows have no neighbours: leave out context")
    fit_config = FitConfig.from_options(
        n_clusters=config["clusters"],
        **options,
        sample=config["sample"],
        batch_size=config["batch_size"],
        **{name: config["trainer"][name] for name in ("n_init", "max_epochs", "tol")},
        random_state=config["seed"],
    )
    has_auto_width = config["encoder"].get("narrow_width") == "auto" and fit_config.encoder == Coding()
    is_table = contents is not None and not contents.is_image and fit_config.adapts_to_table
    return replace(fit_config, encoder=TABLE_CODING) if has_auto_width and is_table else fit_config
