"""From what a user calls a model to a bundle. A name is exported once, and then cached."""

import logging
import os
from pathlib import Path
from urllib.parse import quote

from acclimate.bundle.folder import MANIFEST_FILE, Bundle
from acclimate.bundle.manifest import FORMAT_VERSION
from acclimate.errors import BundleError, ModelError
from acclimate.files import cache_folder
from acclimate.redaction import redacted

Model = str | os.PathLike[str] | Bundle

_log = logging.getLogger(__name__)


def open_model(model: Model) -> Bundle:
    if isinstance(model, Bundle):
        return model
    if (shown := redacted(os.fspath(model))) != os.fspath(model) and not Path(model).exists():
        raise ModelError(f"{shown} is not a model. The model comes first, and then the sources")
    if Path(model).is_file():
        raise ModelError(
            f"{model} is a file, and a bundle is a folder. To make one from a checkpoint: "
            "acclimate export ARCHITECTURE --checkpoint FILE --output BUNDLE"
        )
    if not isinstance(model, str) or Path(model).exists() or not _could_be_a_name(model):
        return Bundle(model)
    from filelock import FileLock  # slow to import

    cached = cache_folder(f"bundles-{FORMAT_VERSION}") / quote(model, safe="")
    with FileLock(f"{cached}.lock"):
        if (cached / MANIFEST_FILE).exists():
            try:
                return Bundle(cached)
            except BundleError as error:
                _log.warning("%s", error)
        _log.info("Exporting %s to the cache", model)
        from acclimate.export.exporter import export_bundle

        return export_bundle(model, cached)


def _could_be_a_name(model: str) -> bool:
    library, _, name = model.rpartition("/")
    return library in ("", "timm", "torchvision") and name[:1].isalpha() and len(name) < 200
