"""Synthetic pictures for the small networks."""

from PIL import Image

from acclimate.bundle.reference import probe_frames

PICTURES = probe_frames((36, 36), 500)


def saved(pictures, folder, labels=None):
    for index, picture in enumerate(pictures):
        parent = folder if labels is None else folder / str(labels[index])
        parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(parent / f"{index}.png")
    return folder
