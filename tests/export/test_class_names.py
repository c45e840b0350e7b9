import enum

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from acclimate.errors import InputError
from acclimate.export.class_names import ordered_class_names

NAMES = ("free", "busy", "blocked")


@pytest.fixture
def read(tmp_path):
    def read(suffix, text, class_count=3):
        (path := tmp_path / f"names.{suffix}").write_bytes(text.encode())
        return ordered_class_names(path, class_count)

    return read


@pytest.mark.parametrize(
    "value",
    [
        list(NAMES),
        {2: "blocked", 0: "free", 1: "busy"},
        {"2": "blocked", "0": "free", "1": "busy"},
        {"blocked": 2, "busy": 1, "free": 0},
        {"blocked": 3, "busy": 2, "free": 1},
        {"blocked": np.int64(2), "busy": torch.tensor(1), "free": 0},
        {"blocked": 2, "busy": 1, "free": 0}.items(),
        dict.fromkeys(NAMES).keys(),
        [(2, "blocked"), (0, "free"), (1, "busy")],
        np.array(NAMES),
        np.array(NAMES, "S"),
        np.array(NAMES)[:, None],
        (name for name in NAMES),
        enum.IntEnum("Bay", {"blocked": 2, "free": 0, "busy": 1}),
        enum.Enum("Bay", NAMES),
        enum.Enum("Bay", {name.upper(): name for name in NAMES}),
        list(enum.IntEnum("Bay", NAMES)),
    ],
)
def test_python_values(value):
    assert ordered_class_names(value, 3) == NAMES


@given(st.permutations(range(12)))
def test_folders_named_by_numbers_keep_their_indices(indices):
    class_to_idx = {str(name): index for name, index in enumerate(indices)}
    expected = tuple(sorted(class_to_idx, key=class_to_idx.get))
    assert ordered_class_names(class_to_idx, 12) == expected
    assert ordered_class_names({i: name for name, i in class_to_idx.items()}, 12) == expected


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("JSON", '\ufeff["free", "busy", "blocked"]'),
        ("json", '{"blocked": 2, "busy": 1, "free": 0}'),
        ("json", '{"0": "free", "2": "blocked", "1": "busy"}'),
        ("json", '{"size": 3, "id2label": {"0": "free", "2": "blocked", "1": "busy"}}'),
        ("json", '{"2":["n00000003","blocked"],"0":["n00000001","free"],"1":["n00000002","busy"]}'),
        ("json", '[{"id":3,"name":"blocked"},{"name":"free","id":1},{"id":2,"name":"busy"}]'),
        ("yaml", "1: busy\n0: free\n2: blocked"),
        ("yaml", "nc: 3\nnames: [free, busy, blocked]"),
        ("yml", "path: data\nnames:\n  2: blocked  # rare\n  0: free\n  1: busy"),
        ("yaml", "- free\n- busy\n- blocked"),
        ("yaml", "- blocked: 2\n- free: 0\n- busy: 1"),
        ("csv", "id;name\n2;blocked\n0;free\n1;busy"),
        ("csv", "Parking bays,,\n,,\nClass Name,colour,ID\nbusy,red,1\nfree,,0\nblocked,grey,2"),
        ("csv", ",label,name\n0,2,blocked\n1,0,free\n2,1,busy"),
        ("csv", "Nummer;Klasse\n3;blocked\n1;free\n2;busy"),
        ("csv", "name,colour\nfree,green\nbusy,red\nblocked,grey"),
        ("csv", "blocked,2.0\nfree,0.0\nbusy,1.0"),
        ("csv", 'name\n"free"\n"busy"\n"blocked"'),
        ("csv", "free;;\nbusy;;\nblocked;;\n;;"),
        ("tsv", "2\tblocked\n0\tfree\n1\tbusy"),
        ("txt", "\ufefffree\r\n\r\n busy \r\nblocked\r\n\r\n"),
        ("txt", "# the bays\rfree\rbusy\rblocked"),
        ("txt", "free, busy, blocked\n"),
        ("txt", "2: blocked; 0: free; 1: busy"),
        ("txt", "2 blocked\n0 free\n1 busy"),
        ("txt", "id name\n02 blocked\n00 free\n01 busy"),
        ("txt", "3. blocked\n1. free\n2. busy"),
        ("txt", "2: blocked\n0: free\n1: busy"),
        ("txt", "blocked 2\nfree 0\nbusy 1"),
        ("txt", "blocked=2\nfree=0\nbusy=1"),
        ("txt", "{2: 'blocked',\n 0: 'free',\n 1: 'busy'}"),
    ],
)
def test_files(read, suffix, text):
    assert read(suffix, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("tench, Tinca tinca", "goldfish, Carassius auratus", "café"),
        ("0 cars", "1 car", "2 cars"),
        ("2 cars", "3 bikes", "10 trucks"),
        ("empty", "1 person", "2 people"),
        ("grade 2", "grade 1", "grade 3"),
        ("2", "0", "1"),
        ("1:1", "4:3", "16:9"),
        ("[other]", "cat", "[none]"),
        ("label", "name", "class"),
        ("crane", "crane", '5" nail'),
    ],
)
def test_a_plain_list_is_taken_as_it_stands(read, names):
    assert read("txt", "\n".join(names)) == ordered_class_names(names, 3) == names


@pytest.mark.parametrize(
    ("suffix", "text", "names"),
    [
        ("yaml", "names: [on, off, no]", ("on", "off", "no")),
        ("yaml", "007: 2\n1.10: 0\nnull: 1", ("1.10", "null", "007")),
        ("yaml", "0: '2'\n1: '0'\n2: '1'", ("2", "0", "1")),
        ("txt", "1 tench, Tinca\n0 cat\n2 2 cars", ("cat", "tench, Tinca", "2 cars")),
        ("txt", "1,tench, Tinca\n0,cat\n2,2 cars", ("cat", "tench, Tinca", "2 cars")),
        ("csv", 'id,name\n1,"tench, Tinca"\n0,007\n2,10', ("007", "tench, Tinca", "10")),
    ],
)
def test_names_keep_their_spelling(read, suffix, text, names):
    assert read(suffix, text) == names


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("txt", "0 free\n\n1 busy\n3 blocked", "line 4 has the index 3, and none has 2"),
        ("txt", "0 free\n1 busy\n1 blocked", "line 3 repeats the index 1 of line 2"),
        ("txt", "2: blocked\n0: free\nbusy", "line 3 has no index"),
        ("txt", "blocked,2\nfree,0\nbusy", "line 3 has no index"),
        ("txt", "id name\n0 free\n1 busy", "2 class names for 3"),
        ("txt", "1 busy\n2 blocked", "2 class names for 3"),
        ("txt", "", "empty"),
        ("csv", "name\nfree\nbusy", "2 class names for 3"),
        ("csv", "id,name\n0,\n1,\n2,", "line 2 has '' where a name belongs"),
        ("csv", "id,name\n0,free\n1,busy", "2 class names for 3"),
        ("csv", "id,name\n0,free\nl,busy\n2,blocked", "line 3 has 'l' where an index belongs"),
        ("csv", "id,name\n0,free\n1,\n2,blocked", "line 3 has '' where a name belongs"),
        ("csv", "id,name\n0,free\n1,busy, full\n2,blocked", "line 3 has more columns"),
        ("csv", "0,free,green\n1,busy,red\n2,blocked,grey", "line 1 has more than one name"),
        ("csv", "0,2,blocked\n1,0,free\n2,1,busy", "more than one column could be the indices"),
        ("yaml", "0: free\n1: busy\n1: full\n2: blocked", "line 3 repeats the index 1"),
        ("yaml", "names: [free, busy", "not valid YAML.*line 1"),
        ("json", '{"0": "free", "1": "busy", "1": "full", "2": "blocked"}', "repeats the index 1"),
        ("json", '["free", null, "blocked"]', "item 2 has None"),
        ("json", '{"names": ["a", "b", "c"], "labels": ["c", "b", "a"]}', "other classes"),
        ("json", '["free",\n"busy",]', "not valid JSON.*line 2"),
    ],
)
def test_an_unclear_file_is_refused(read, suffix, text, message):
    with pytest.raises(InputError, match=rf"names\.{suffix}: .*{message}"):
        read(suffix, text)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (set(NAMES), "a set has no order"),
        (frozenset(NAMES), "a set has no order"),
        ({0: "free", 1: "busy", 5: "blocked"}, "has the index 5, and none has 2"),
        ({"free": 0, "busy": 1, "blocked": 1}, "'blocked' repeats the index 1"),
        ({"free": "green", "busy": "red", "blocked": "grey"}, "no class index"),
        (3, "neither a list"),
    ],
)
def test_a_value_with_no_order_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        ordered_class_names(value, 3)
