"""A regions file is read as it was meant, or refused with the line and the fix."""

import json
import pickle
import re

import pytest

from acclimate.errors import InputError
from acclimate.runtime.sources.regions import MAX_REGIONS, read_regions

BOX = "[10, 20, 30, 40]"


def regions_in(folder, text):
    (path := folder / "regions.yaml").write_text(text, "utf-8")
    return read_regions(path)


@pytest.mark.parametrize("layout", [{"indent": "\t"}, {"separators": (",", ":")}])
def test_json_and_yaml_say_the_same(tmp_path, layout):
    corners = [[230, 706], [317, 712], [233, 898], [143, 881.5]]
    document = {"size": [1920, 1080], "regions": {"gate": [1, 2, 30, 40], "bay 🚗": corners}}
    regions = regions_in(tmp_path, json.dumps(document, **layout))
    text = f"regions:\n  gate: [1, 2, 30, 40]\n  bay 🚗: {corners}\nsize: [1920, 1080]  # drawn on"
    assert regions == regions_in(tmp_path, text) == pickle.loads(pickle.dumps(regions))
    assert regions.names == ("gate", "bay 🚗")


def test_names_and_numbers_stay_as_typed(tmp_path):
    names = ("1", "01", "1.0", "on", "no", "null", "12:30", "2024-01-01")
    regions = regions_in(
        tmp_path, "regions:" + "".join(f"\n  {n}: [010, 0, 020, 9]" for n in names)
    )
    assert regions.names == names
    assert regions.shapes[0] == (10, 0, 20, 9)  # YAML would read them as octal


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no 'regions' key"),
        ("regions:", "line 1: under 'regions', list each"),
        (f"regions:\n  - {BOX}", "with no dash"),
        (f"region:\n  a: {BOX}", "line 1: unknown key 'region': did you mean 'regions'"),
        (f"regions:\ngate: {BOX}", "line 2: unknown key 'gate': the keys are"),
        (f"regions:\n  a: {BOX}\nregions:\n  b: {BOX}", "line 3: 'regions' is given twice"),
        (f"regions:\n  a: {BOX}\n  'a': {BOX}", "line 3: two regions are called 'a'"),
        (f"regions:\n  '': {BOX}", "a name must be"),
        ("regions:\n  a: [100, 50, 30, 40]", "x, y, width and height, write [100, 50, 130, 90]"),
        ("regions:\n  a: [1, 2, 3]", "line 2: region 'a': write [left"),
        ("regions:\n  a: [1, 2, 30px, 40]", "'30px' is not a number"),
        ("regions:\n  a: [1, 2, nan, 40]", "'nan' is not a number"),
        ("regions:\n  a: [0.1, 0.2, 0.5, 1]", "fractions of the picture"),
        ("regions:\n  a: [[0, 0], [0, 9], [9, 9], [9, 0]]", "anticlockwise"),
        ("regions:\n  a: [[0, 0], [9, 0], [0, 9], [9, 9]]", "sides cross"),
        ("regions:\n  a: [[0, 0], [9, 0], [2, 2], [0, 9]]", "bend inward"),
        (f"size: 1920x1080\nregions:\n  a: {BOX}", "line 1: size must be [width, height]"),
        (f"size: [15, 100]\nregions:\n  a: {BOX}", "region 'a' lies outside the picture of 15 x"),
        ("regions:\n  a: [1, 2, 3, 4\n  b: 1", "line 2: not valid YAML or JSON"),
        pytest.param("[" * 2000, "not valid YAML or JSON", id="deep"),
        pytest.param("#" * (2 << 20), "over 1 MB", id="large"),
        pytest.param(
            "regions:" + "".join(f"\n  {n}: 0" for n in range(MAX_REGIONS + 1)),
            "over the limit of 1,000",
            id="many",
        ),
        pytest.param(
            f"regions:\n  0: &0 {BOX}"
            + "".join(f"\n  {n + 1}: &{n + 1} [*{n}, *{n}, *{n}, *{n}]" for n in range(60)),
            "line 3: region '1'",
            id="alias bomb",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"regions\.yaml.*{re.escape(message)}"):
        regions_in(tmp_path, text)


def test_without_a_size_a_smaller_frame_asks_for_one(tmp_path):
    regions = regions_in(tmp_path, f"regions:\n  a: {BOX}")
    assert regions.scaled_to(640, 480) == [(10, 20, 30, 40)]
    with pytest.raises(InputError, match=r"region 'a' lies outside .* add size"):
        regions.scaled_to(16, 16)


def test_another_aspect_ratio_is_stretched_with_one_warning(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "acclimate.runtime.sources.regions._log.warning", lambda *parts: warnings.append(parts)
    )
    regions = regions_in(tmp_path, f"size: [100, 50]\nregions:\n  a: {BOX}")
    assert (regions.scaled_to(200, 100), warnings) == ([(20, 40, 60, 80)], [])
    assert regions.scaled_to(100, 100) == regions.scaled_to(100, 100) == [(10, 40, 30, 80)]
    assert len(warnings) == 1
