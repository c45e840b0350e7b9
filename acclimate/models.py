"""From what a user calls a model to a bundle. A name is exported once, and then cached."""

import logging
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

from acclimate.bundle.folder import MANIFEST_FILE, Bundle
from acclimate.bundle.manifest import FORMAT_VERSION
from acclimate.errors import BundleError, ModelError, first_line
from acclimate.files import cache_errors, cache_folder, status_of
from acclimate.redaction import redacted

Model = str | os.PathLike[str] | Bundle

_log = logging.getLogger(__name__)


def open_model(model: Model) -> Bundle:
    if isinstance(model, Bundle):
        return model
    text = os.fspath(model)
    if (shown := redacted(text)) != text and not os.path.lexists(text):
        raise ModelError(f"{shown} is not a model. The model comes first, and then the sources")
    try:
        exists = status_of(Path(model))
    except OSError as error:
        raise ModelError(f"can't read the model {shown}: {first_line(error)}") from error
    if Path(model).is_file():
        raise ModelError(
            f"{model} is a file, and a bundle is a folder. To make one from a checkpoint: "
            "acclimate export ARCHITECTURE --checkpoint FILE --output BUNDLE"
        )
    if not isinstance(model, str) or exists or not _could_be_a_name(model):
        return Bundle(model)
    cached = cache_folder(f"bundles-{FORMAT_VERSION}") / quote(model, safe="")
    # Without the lock, which can't be taken in a read-only cache.
    with suppress(BundleError, OSError):
        return Bundle(cached)
    from filelock import FileLock  # slow to import

    with ExitStack() as stack:
        with cache_errors():
            stack.enter_context(FileLock(f"{cached}.lock"))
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
